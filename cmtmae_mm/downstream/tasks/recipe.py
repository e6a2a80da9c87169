"""What a task makes its config from, and the parts of it that the tasks share."""

import math
from typing import Any, NamedTuple

from cmtmae_mm.weights.spec import EncoderSpec

SMOOTH = {"backend": "pillow", "interpolation": "bicubic"}
FLIP = {"type": "RandomFlip", "prob": 0.5}


class Budget(NamedTuple):
    patches: int
    frozen: float  # the share of the blocks
    batch: int  # on each device
    steps: int  # more than this gain little
    work: float = math.inf  # in the backbone's multiply-adds
    head_width: int = 256


class Choices(NamedTuple):
    spec: EncoderSpec  # on the chosen grid
    frozen_blocks: int
    head_width: int
    batch: int  # over all devices
    epochs: int

    def backbone(self, out_type: str) -> dict[str, Any]:
        options = {"out_type": out_type, "frozen_blocks": self.frozen_blocks}
        return {"type": "mmpretrain.CMTMAEViT", **self.spec.backbone_options(), **options}

    @property
    def pyramid(self) -> dict[str, Any]:
        widths = {"in_channels": self.spec.width, "out_channels": self.head_width}
        return {"type": "mmpretrain.SimplePyramid", **widths}

    @property
    def statistics(self) -> dict[str, list[float]]:
        return {k: [round(255 * v, 4) for v in getattr(self.spec, k)] for k in ("mean", "std")}


class Recipe(NamedTuple):
    name: str
    model: dict[str, Any]
    train: list[dict]  # the pipelines after the photo is loaded
    val: list[dict]
    evaluator: dict[str, Any]
    best: dict[str, Any]  # `FinetuneHook`'s options
    visualizer: str
    visualization_hook: dict[str, Any]
