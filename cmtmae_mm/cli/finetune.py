"""finetune and predict."""

import json
from pathlib import Path
from typing import Any

from cmtmae_mm import api
from cmtmae_mm.cli.common import (
    ENCODER_HELP,
    IMAGES_HELP,
    add_command,
    add_image_size,
    add_json_flag,
    add_reading,
    output_to_stderr,
)

LABELS_HELP = (
    "classify: class folders or a CSV; segment: a folder of photos and masks; "
    "detect: a COCO JSON, a VOC split file or root, or a YOLO folder"
)


def add_commands(commands: Any) -> None:
    parser = add_command(commands, finetune)
    add = parser.add_argument
    add("task", choices=("classify", "segment", "detect"))
    add("encoder", metavar="ENCODER", help=ENCODER_HELP)
    add("--train", required=True, metavar="LABELS", help=LABELS_HELP)
    add("--val", metavar="LABELS", help="default: a fifth of --train")
    add("--work-dir", required=True, metavar="D", help="where the run is kept")
    add("--epochs", type=int, metavar="N", help="default: by the hardware and the photos")
    add("--batch-size", type=int, metavar="N", help="photos per step, over all devices")
    add_image_size(parser, "by the hardware, in the photos' shape")
    add("--devices", type=int, default=1, metavar="N", help="GPUs to use")
    add("--seed", type=int, default=0, metavar="N")
    add_reading(parser)
    add_json_flag(parser)

    add_reading(parser := add_command(commands, predict))
    add = parser.add_argument
    add("model", metavar="MODEL", help="a finished finetune work folder, or its model.safetensors")
    add("images", nargs="+", metavar="IMAGES", help=IMAGES_HELP)
    add("-o", "--output", type=Path, required=True, metavar="DIR")
    add("--show", action="store_true", help="also draw the answers on the photos")


def finetune(as_json: bool, **options: Any) -> None:
    """Train a classifier, segmenter or detector on your labels. Run it again to resume."""
    if not as_json:
        api.finetune(**options)
        return
    with output_to_stderr():
        figures = api.finetune(**options)
    print(json.dumps(figures))


def predict(**options: Any) -> None:
    """Write a fine-tuned model's answers for new photos."""
    print(f"Wrote {api.predict(**options)}")
