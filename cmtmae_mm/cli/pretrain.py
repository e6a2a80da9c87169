"""demo, pretrain and doctor."""

import json
from pathlib import Path
from typing import Any

from cmtmae_mm.auto import pipeline
from cmtmae_mm.auto.doctor import examine
from cmtmae_mm.auto.sizes import RECIPES, SIZES
from cmtmae_mm.auto.verdict import FIGURES
from cmtmae_mm.cli.common import (
    ENCODER_HELP,
    IMAGES_HELP,
    add_command,
    add_image_size,
    add_json_flag,
    add_reading,
    output_to_stderr,
)

DEMO_STEPS, DEMO_BATCH = 240, 14  # one step shows each sample photo once


def add_commands(commands: Any) -> None:
    add = add_command(commands, demo).add_argument
    add("--work-dir", type=Path, default=Path("work_dirs/demo"), metavar="D")

    parser = add_command(commands, pretrain)
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGES", help=IMAGES_HELP)
    add("--work-dir", required=True, metavar="D", help="where the run is kept")
    add("--model", choices=SIZES, help="default: by the hardware and the number of images")
    add("--recipe", choices=RECIPES, help="default: adapt from a public --init, otherwise fast")
    add("--teacher", metavar="NAME", help="any ViT: a hub name, a folder, ARCH:TAG or an ENCODER")
    add("--epochs", type=float, metavar="N", help="of both stages together")
    add("--batch-size", type=int, metavar="N", help="images per optimiser step, over all devices")
    add_image_size(parser, "by the model and the hardware")
    add("--val", metavar="DIR", help="held-out images; class folders give a verdict")
    add("--init", metavar="ENCODER", help=f"start from {ENCODER_HELP}")
    add("--devices", type=int, default=1, metavar="N", help="GPUs to use")
    add("--seed", type=int, default=0, metavar="N")
    add_reading(parser)
    add_json_flag(parser)

    add = add_command(commands, doctor).add_argument
    add("--teacher", metavar="NAME", help="try this teacher instead of the default ones")


def demo(work_dir: Path) -> None:
    """Run both stages of the paper's method on a few sample photos."""
    pipeline.pretrain(
        None, work_dir, model="mini", recipe="paper", epochs=DEMO_STEPS, batch_size=DEMO_BATCH
    )


def pretrain(as_json: bool, **options: Any) -> None:
    """Pre-train an encoder on a folder of images. Run it again to resume."""
    if not as_json:
        pipeline.pretrain(**options)
        return
    with output_to_stderr():
        verdict = pipeline.verdict_of(pipeline.pretrain(**options).parent)
    print(json.dumps({name: getattr(verdict, name) for name in FIGURES}))


def doctor(teacher: str | None) -> None:
    """Check the installation, the devices and the teachers."""
    for level, text in examine(teacher):
        print(f"{level:<8}{text}", flush=True)
