"""lightly-train's distillation of DINOv2-small into a ViT of mini's size, saved in timm's form.

It runs in an environment of its own, with lightly-train and timm, and imports nothing of ours.
"""

import argparse
import json
import os
from pathlib import Path

os.environ["LIGHTLY_TRAIN_EVENTS_DISABLED"] = "1"  # its usage reporting

import lightly_train
import timm
from safetensors.torch import save_file

ARCHITECTURE, SIZE = "vit_base_patch16_224", 112
STUDENT = {"img_size": SIZE, "patch_size": 14, "embed_dim": 192, "depth": 4, "num_heads": 3}
PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "teacher", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--lr", type=float, default=1.7e-3)  # its best; see docs/performance.md
    parser.add_argument("--precision", choices=PRECISIONS, default="bf16")
    given = parser.parse_args()
    student = timm.create_model(ARCHITECTURE, num_classes=0, **STUDENT)
    lightly_train.pretrain(
        out=given.output / "log",
        data=given.images,
        model=student,
        method="distillation",
        method_args={
            "teacher": timm.create_model(f"local-dir:{given.teacher}", pretrained=True),
            "reference_batch_size": 64,
        },
        epochs=given.epochs,
        batch_size=64,
        precision=PRECISIONS[given.precision],
        optim="adamw",
        optim_args={"lr": given.lr},
        transform_args={"image_size": (SIZE, SIZE)},
    )
    inputs = {key: student.pretrained_cfg[key] for key in ("first_conv", "classifier")}
    inputs |= {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
    config = {"architecture": ARCHITECTURE, "num_classes": 0, "model_args": STUDENT}
    config["pretrained_cfg"] = inputs | {"input_size": (3, SIZE, SIZE), "num_classes": 0}
    (given.output / "config.json").write_text(json.dumps(config))
    save_file(student.state_dict(), given.output / "model.safetensors")


if __name__ == "__main__":
    main()
