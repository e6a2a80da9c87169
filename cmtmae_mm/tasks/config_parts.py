"""What a task makes its share of a config from, and the parts that several tasks use."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cmtmae_mm.models.pyramid import LEVELS, PIXELS_A_PATCH
from cmtmae_mm.weights.spec import EncoderSpec

HEAD_LR = 1e-3  # of new layers under AdamW
FEWEST_PATCHES = 2  # along a side
CROP_MARGIN = 1.06  # so small, since a defect may lie at the photo's edge
BICUBIC = {"backend": "pillow", "interpolation": "bicubic"}
FLIP = {"type": "RandomFlip", "prob": 0.5}
GROUP_NORM = {"type": "GN", "num_groups": 8}
LOADER_SPLITS = {"train_dataloader": "train", "val_dataloader": "val", "test_dataloader": "val"}


class Budget(NamedTuple):
    """How much a run takes on by default, on one kind of device."""

    patches: int  # in an input
    frozen_share: float  # of the blocks
    batch: int  # on each device
    steps: int  # more than this gain little
    work: float = math.inf  # in the backbone's multiply-adds
    head_width: int = 256
    student_share: float = 1  # of the steps and the work, for a model with a teacher's labels


class ConfigParts(NamedTuple):
    """A task's share of a config. Without a `curve`, nothing is validated during training."""

    description: str  # of what the model adds to the encoder
    model: dict[str, Any]
    train_steps: list[dict]  # the pipelines, after the photo is loaded
    val_steps: list[dict]
    curve: dict[str, Any] | None = None  # `FinetuneHook`'s options
    evaluator: dict[str, Any] | Sequence[dict] = ()
    val_evaluator: dict[str, Any] | None = None  # where the curve needs another than `evaluator`
    visualizer: str = "UniversalVisualizer"
    visualization_hook: dict[str, Any] | None = None


class ModelChoices(NamedTuple):
    """The encoder and the sizes that `finetune` has chosen, and the parts that follow from them."""

    spec: EncoderSpec  # on the chosen grid
    size: tuple[int, int]  # the input's height and width, which a pyramid resizes for its ViT
    frozen_blocks: int
    head_width: int
    maps: tuple[tuple[int, int], ...] = ()  # the channels and stride of a timm backbone's stages
    is_teacher: bool = False  # frozen, and shown each photo in the same way every time

    @property
    def statistics(self) -> dict[str, list[float]]:
        """The mean and deviation, as a data preprocessor takes them."""
        return self.spec.stock_statistics

    def backbone(self, out_type: str) -> dict[str, Any]:
        if self.spec.is_timm:
            return {
                "type": "mmpretrain.TimmBackbone",
                "spec": replace(self.spec, trained_on="", start="").as_stored(),
                "out_type": out_type,
            }
        return {"type": "mmpretrain.CMTMAEViT", **self._vit_options(), "out_type": out_type}

    def _vit_options(self) -> dict[str, Any]:
        options = self.spec.backbone_options() | {"frozen_blocks": self.frozen_blocks}
        if self.is_teacher:
            options["frozen"] = True
        return options

    # For a model that says something about the whole photo.

    def pooled_parts(self) -> dict[str, Any]:
        """Returns a backbone and a neck that give one vector of the encoder's width."""
        if self.spec.is_timm:
            return {"backbone": self.backbone("pooled"), "neck": None}
        # transformers' DINOv2 has no classifier for the class token alone. Frozen, that is better.
        variant = self.spec.variant
        if variant.class_token and (self.is_teacher or not variant.layer_scale):
            return {"backbone": self.backbone("cls_token"), "neck": None}
        return {"backbone": self.backbone("featmap"), "neck": {"type": "GlobalAveragePooling"}}

    def photo_steps(self, is_training: bool) -> list[dict]:
        """Returns an mmpretrain pipeline that stretches the whole photo to the input."""
        height, width = self.size
        pack = {"type": "PackInputs"}
        if not is_training:
            return [{"type": "Resize", "scale": (width, height), **BICUBIC}, pack]
        larger = round(CROP_MARGIN * width), round(CROP_MARGIN * height)
        return [
            {"type": "Resize", "scale": larger, **BICUBIC},
            {"type": "RandomCrop", "crop_size": (height, width)},
            FLIP,
            pack,
        ]

    # For a model that places things within the photo.

    def pyramid_parts(self) -> dict[str, Any]:
        """Returns a backbone with four maps, and a neck that gives five of the head's width."""
        if self.spec.is_timm:
            widths = [channels for channels, _ in self.maps]
            backbone = self.backbone("maps")
        else:
            widths = [self.head_width] * LEVELS
            backbone = {
                "type": "mmpretrain.CMTMAEPyramid",
                **self._vit_options(),
                "out_channels": widths,
            }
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
        """The strides of the neck's five maps."""
        third = self.maps[2][1] if self.spec.is_timm else PIXELS_A_PATCH
        return [third * share for share in (1 / 4, 1 / 2, 1, 2, 4)]

    @property
    def size_divisor(self) -> int:
        """An input's sides are padded to a multiple of this."""
        return int(self.strides[3]) if self.spec.is_timm else PIXELS_A_PATCH


def heads_of(model: dict[str, Any]) -> list[str]:
    return [name for name in model if name.endswith("head")]
