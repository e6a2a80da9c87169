"""What a task makes its config from, and the parts of it that the tasks share."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from cmtmae_mm.models.pyramid import LEVELS, PIXELS_A_PATCH
from cmtmae_mm.weights.spec import EncoderSpec

SMOOTH = {"backend": "pillow", "interpolation": "bicubic"}
FLIP = {"type": "RandomFlip", "prob": 0.5}
GROUP_NORM = {"type": "GN", "num_groups": 8}


class Budget(NamedTuple):
    patches: int
    frozen: float  # the share of the blocks
    batch: int  # on each device
    steps: int  # more than this gain little
    work: float = math.inf  # in the backbone's multiply-adds
    head_width: int = 256
    taught: float = 1  # the share of the steps and the work that a teacher's student takes


class Choices(NamedTuple):
    spec: EncoderSpec  # on the chosen grid
    size: tuple[int, int]  # the input's height and width, which a pyramid resizes for its ViT
    frozen_blocks: int
    head_width: int
    maps: tuple[tuple[int, int], ...] = ()  # the channels and stride of a timm backbone's stages
    is_teacher: bool = False  # frozen, and shown each photo in the same way every time

    def backbone(self, out_type: str) -> dict[str, Any]:
        if self.spec.is_timm:
            return {
                "type": "mmpretrain.TimmBackbone",
                "spec": replace(self.spec, trained_on="").as_stored(),
                "out_type": out_type,
            }
        options = {"out_type": out_type, "frozen_blocks": self.frozen_blocks}
        options |= {"frozen": True} if self.is_teacher else {}
        return {"type": "mmpretrain.CMTMAEViT", **self.spec.backbone_options(), **options}

    @property
    def dense_parts(self) -> dict[str, Any]:
        """A backbone with four maps, and a neck that gives five of the head's width."""
        if self.maps:
            widths = [channels for channels, _ in self.maps]
            backbone = self.backbone("maps")
        else:
            widths = [self.head_width] * LEVELS
            backbone = self.backbone("featmap")
            del backbone["out_type"]
            backbone |= {"type": "mmpretrain.CMTMAEPyramid", "out_channels": widths}
        neck = {
            "type": "FPN",
            "in_channels": widths,
            "out_channels": self.head_width,
            "num_outs": 5,
            "norm_cfg": GROUP_NORM,
        }
        return {"backbone": backbone, "neck": neck}

    @property
    def strides(self) -> list[float]:
        """Of the neck's maps."""
        third = self.maps[2][1] if self.maps else PIXELS_A_PATCH
        return [third * share for share in (1 / 4, 1 / 2, 1, 2, 4)]

    @property
    def size_divisor(self) -> int:
        """An input's sides are padded to a multiple of this."""
        return int(self.strides[3]) if self.maps else PIXELS_A_PATCH

    @property
    def statistics(self) -> dict[str, list[float]]:
        return self.spec.stock_statistics


class Recipe(NamedTuple):
    name: str
    model: dict[str, Any]
    train: list[dict]  # the pipelines after the photo is loaded
    val: list[dict]
    evaluator: dict[str, Any]
    curve: dict[str, Any]  # `FinetuneHook`'s options
    visualizer: str
    visualization_hook: dict[str, Any]
    val_evaluator: dict[str, Any] | None = None  # where the curve shows another figure
