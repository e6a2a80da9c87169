"""probe, embed, show and export."""

from pathlib import Path
from typing import Any

import torch

from cmtmae_mm import api
from cmtmae_mm.cli.common import (
    ENCODER_HELP,
    add_command,
    add_image_size,
    add_json_flag,
    encoder_on_device,
    print_result,
)
from cmtmae_mm.data.centred import centre_crop
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.evaluation import embed as embedding
from cmtmae_mm.evaluation.features import POOLS
from cmtmae_mm.models.from_checkpoint import load_model
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.viz.panels import draw_panels
from cmtmae_mm.weights.atomic import atomic_write
from cmtmae_mm.weights.exports import FORMATS


def add_commands(commands: Any) -> None:
    parser = add_command(commands, probe)
    parser.add_argument("encoder", metavar="ENCODER", help=ENCODER_HELP)
    parser.add_argument("--train", required=True, metavar="DIR", help="class folders to learn from")
    parser.add_argument("--val", required=True, metavar="DIR", help="class folders to score")
    add_image_size(parser, "the encoder's")
    add_json_flag(parser)

    parser = add_command(commands, embed)
    add_image_size(parser, "the encoder's")
    add = parser.add_argument
    add("encoder", metavar="ENCODER", help=ENCODER_HELP)
    add("images", metavar="IMAGES", help="any folder of images")
    add("-o", "--output", type=Path, required=True, metavar="FILE.npz")
    add("--pool", choices=POOLS, default="mean", help="which tokens to keep (default: mean)")

    add = add_command(commands, show).add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint or a work folder")
    add("images", type=Path, nargs="+", metavar="IMAGE")
    add("-o", "--output", type=Path, required=True, metavar="FILE.png")

    add = add_command(commands, export).add_argument
    add("source", metavar="ENCODER|MODEL", help=f"a fine-tuned model, {ENCODER_HELP}")
    add("--to", choices=FORMATS, required=True)
    add("--encoder-only", action="store_true", help="leave out a fine-tuned model's head")
    add("-o", "--output", type=Path, required=True, metavar="DIR")


def probe(
    encoder: str, train: str, val: str, image_size: tuple[int, int] | None, as_json: bool
) -> None:
    """Score an encoder by k-NN and a linear classifier."""

    print_result(
        lambda: api.probe(encoder, train, val, image_size=image_size), as_json, _probe_table
    )


def _probe_table(scores: dict) -> str:
    width = max(len("Class"), *map(len, scores["per_class"]))
    row = "{:<{width}}{images:>8,}{knn:>7.1f}%{linear:>7.1f}%".format
    return "\n".join(
        [
            "k-NN top-1    {knn:.1f}%\nLinear top-1  {linear:.1f}%".format_map(scores),
            "Balanced      {balanced:.1f}%  the linear mean over the classes".format_map(scores),
            "Majority      {majority:.1f}%  always the largest class\n".format_map(scores),
            f"{'Class':<{width}}{'Images':>8}{'k-NN':>8}{'Linear':>8}",
            *(row(name, width=width, **own) for name, own in scores["per_class"].items()),
        ]
    )


def embed(
    encoder: str, images: str, output: Path, pool: str, image_size: tuple[int, int] | None
) -> None:
    """Write the features of a folder's images."""
    files = find_images(images)
    print(files.summary())
    shape = embedding.embed(encoder_on_device(encoder, image_size), files, output, pool)
    print(f"Wrote features of shape {shape} to {output}")


def show(checkpoint: Path, images: list[Path], output: Path) -> None:
    """Draw attention, mask, error and features for some images."""
    model = load_model(checkpoint).to(best_device())
    crops = torch.stack([centre_crop(path, model.input_size) for path in images])
    with atomic_write(output) as partial:
        draw_panels(model, crops).save(partial, "PNG")
    print(f"Wrote {output}")


def export(output: Path, **options: Any) -> None:
    """Write an encoder or a fine-tuned model for timm, transformers or ONNX Runtime."""
    difference = api.export(output=output, **options)
    print(f"Wrote {output}. Its outputs differ from the original's by at most {difference:.1e}.")
