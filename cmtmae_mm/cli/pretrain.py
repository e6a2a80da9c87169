"""demo, pretrain and doctor."""

import re
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from cmtmae_mm.auto import pipeline
from cmtmae_mm.auto.doctor import examine
from cmtmae_mm.auto.sizes import DEFAULT_RECIPE, RECIPES, SIZES
from cmtmae_mm.cli.common import ENCODER_HELP, add_command

DEMO_STEPS, DEMO_BATCH = 240, 14  # one step shows each sample photo once


def add_commands(commands: Any) -> None:
    add = add_command(commands, demo).add_argument
    add("--work-dir", type=Path, default=Path("work_dirs/demo"), metavar="D")

    add = add_command(commands, pretrain).add_argument
    add("images", metavar="IMAGES", help="any folder of images")
    add("--work-dir", required=True, metavar="D", help="where the run is kept")
    add("--model", choices=SIZES, help="default: by the hardware and the number of images")
    add(
        "--recipe",
        choices=RECIPES,
        default=DEFAULT_RECIPE,
        help="fast, the default, goes beyond the paper",
    )
    add(
        "--teacher", metavar="NAME", help="ARCH:TAG for CLIP, a timm name, a repository or a folder"
    )
    add("--epochs", type=float, metavar="N", help="of both stages together")
    add("--batch-size", type=int, metavar="N", help="images per optimiser step, over all devices")
    add("--image-size", type=_image_size, metavar="H[xW]")
    add("--val", metavar="DIR", help="held-out images; class folders add k-NN")
    add("--init", metavar="ENCODER", help=f"start from {ENCODER_HELP}")
    add("--devices", type=int, default=1, metavar="N", help="GPUs to use")
    add("--seed", type=int, default=0, metavar="N")

    add = add_command(commands, doctor).add_argument
    add("--teacher", metavar="NAME", help="try this teacher instead of the default ones")


def _image_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)):
        raise ArgumentTypeError(f"{text!r} is not a size like 224 or 192x256")
    return int(match[1]), int(match[2] or match[1])


def demo(work_dir: Path) -> None:
    """Run both stages of the paper's method on a few sample photos."""
    pipeline.pretrain(
        None, work_dir, model="mini", recipe="paper", epochs=DEMO_STEPS, batch_size=DEMO_BATCH
    )


def pretrain(**options: Any) -> None:
    """Pre-train an encoder on a folder of images. Run it again to resume."""
    pipeline.pretrain(**options)


def doctor(teacher: str | None) -> None:
    """Check the installation, the devices and the teachers."""
    for level, text in examine(teacher):
        print(f"{level:<8}{text}", flush=True)
