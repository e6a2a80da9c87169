"""lightly-train's distillation of DINOv2-small into a ViT of mini's size, saved in timm's form.

It runs in an environment of its own, with lightly-train and timm, and imports nothing of ours.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

os.environ["LIGHTLY_TRAIN_EVENTS_DISABLED"] = "1"  # its usage reporting

import lightly_train
import timm
from safetensors.torch import save_file

ARCHITECTURE = "vit_base_patch16_224"
SIZE = 112
BATCH_SIZE = 64
STUDENT = {"img_size": SIZE, "patch_size": 14, "embed_dim": 192, "depth": 4, "num_heads": 3}
PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "teacher", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--lr", type=float, default=1.7e-3)  # its best; see docs/performance.md
    parser.add_argument("--precision", choices=PRECISIONS, default="bf16")
    arguments = parser.parse_args()

    student = timm.create_model(ARCHITECTURE, num_classes=0, **STUDENT)
    teacher = timm.create_model(f"local-dir:{arguments.teacher}", pretrained=True)
    lightly_train.pretrain(
        out=arguments.output / "log",
        data=arguments.images,
        model=student,
        method="distillation",
        method_args={"teacher": teacher, "reference_batch_size": BATCH_SIZE},
        epochs=arguments.epochs,
        batch_size=BATCH_SIZE,
        precision=PRECISIONS[arguments.precision],
        optim="adamw",
        optim_args={"lr": arguments.lr},
        transform_args={"image_size": (SIZE, SIZE)},
    )
    save_for_timm(student, arguments.output)


def save_for_timm(student: Any, folder: Path) -> None:
    config = {
        "architecture": ARCHITECTURE,
        "num_classes": 0,
        "model_args": STUDENT,
        "pretrained_cfg": {
            "first_conv": student.pretrained_cfg["first_conv"],
            "classifier": student.pretrained_cfg["classifier"],
            "mean": timm.data.IMAGENET_DEFAULT_MEAN,
            "std": timm.data.IMAGENET_DEFAULT_STD,
            "input_size": (3, SIZE, SIZE),
            "num_classes": 0,
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(student.state_dict(), folder / "model.safetensors")


if __name__ == "__main__":
    main()
