"""probe, select, embed, show and export."""

from pathlib import Path
from typing import Any

import torch

from cmtmae_mm import api
from cmtmae_mm.cli.printing import print_result
from cmtmae_mm.data.fits import fit_image
from cmtmae_mm.data.ranges import with_encoders_reading
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.engine.request import as_source
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.embed import write_features
from cmtmae_mm.evaluation.features import stream_features
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.models.from_checkpoint import load_model
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.runtime.outputs import output_files
from cmtmae_mm.viz.panels import draw_panels
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder

MOST_ROWS = 1000


def probe(as_json: bool, **options: Any) -> None:
    print_result(lambda: api.probe(**options), as_json, _probe_table)


def _probe_table(scores: dict) -> str:
    width = max(len("Class"), *map(len, scores["per_class"]))
    row = "{:<{width}}{images:>8,}{knn:>7.1f}%{linear:>7.1f}%".format
    return "\n".join(
        [
            "k-NN top-1    {knn:.1f}%".format_map(scores),
            "Standardised  {knn_standardised:.1f}%  k-NN with equal channels".format_map(scores),
            "Linear top-1  {linear:.1f}%".format_map(scores),
            "Balanced      {balanced:.1f}%  the linear mean over the classes".format_map(scores),
            "Majority      {majority:.1f}%  always the commonest class of --val".format_map(scores),
            "Seen          {seen:.0f}%  of the images' area\n".format_map(scores),
            f"{'Class':<{width}}{'Images':>8}{'k-NN':>8}{'Linear':>8}",
            *(row(name, width=width, **own) for name, own in scores["per_class"].items()),
        ]
    )


def select(**options: Any) -> None:
    api.select(**options)


def embed(
    encoder: str,
    images: list[str],
    output: Path,
    pool: str,
    standardise: list[str] | None,
    image_size: tuple[int, int] | None,
    exclude: list[str] | None,
    **options: Any,
) -> None:
    files, given = gather_photos(images, exclude), ImageOptions.of(options)
    loaded, given = api.prepare_embedding(encoder, pool, standardise, image_size, exclude, given)
    files = with_encoders_reading(files, loaded.spec.reading, given)
    print(files.summary(), flush=True)
    spec, batches = loaded.spec, stream_features(loaded, files, pool)
    facts = {
        "encoder": as_source(encoder),
        "image_size": spec.image_size,
        "grid": spec.grid,
        "pool": pool,
    }
    with output_files("embed", output) as folder, folder.write(output.name) as partial:
        shape, seen = write_features(batches, files.root, partial, **facts)
    print(f"Wrote features of shape {shape} to {output}. They saw {seen:.0%} of the images.")


def show(
    checkpoint: Path, images: list[str], output: Path, exclude: list[str] | None, **options: Any
) -> None:
    files = gather_photos(images, exclude)
    if any(files.path(index).resolve() == output.resolve() for index in range(len(files))):
        raise UserError(f"{output} is one of the images. Choose another -o.")
    if len(files) > MOST_ROWS:
        raise UserError(f"These are {len(files):,} images, and `show` draws {MOST_ROWS} at most.")
    model = load_model(checkpoint, options["image_size"]).to(best_device())
    finished = checkpoint.is_dir() and (checkpoint / ENCODER_FILE).is_file()  # it has the best fit
    known = (read_encoder(checkpoint) if finished else model.encoder_weights()).spec.reading
    files = with_encoders_reading(files, known, ImageOptions.of(options))
    fitted = [fit_image(source, model.input_size, files.reading) for source in files.sources()]
    if (rows := sum(len(each.tiles) for each in fitted)) > MOST_ROWS:
        raise UserError(f"These make {rows:,} tiles, and `show` draws {MOST_ROWS:,} at most.")
    with output_files("show", output) as folder, folder.write(output.name) as partial:
        tiles = torch.cat([each.tiles for each in fitted])
        draw_panels(model, tiles).save(partial, "PNG")
    seen = sum(each.seen for each in fitted) / len(fitted)
    print(
        f"{files.summary()}\nWrote {output}, with {len(tiles)} rows and {seen:.0%} of the images."
    )


def export(output: Path, **options: Any) -> None:
    difference = api.export(output=output, **options)
    print(f"Wrote {output}. Its outputs differ from the original's by at most {difference:.1e}.")
