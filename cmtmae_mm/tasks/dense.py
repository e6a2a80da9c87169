"""What the tasks that place things within a photo share."""

from pathlib import Path
from typing import Any, ClassVar

from cmtmae_mm.labels.layouts import splits_of
from cmtmae_mm.labels.samples import Sample, Split
from cmtmae_mm.models.pyramid import PIXELS_A_PATCH, grid_for
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.config_parts import HEAD_LR, LOADER_SPLITS, ModelChoices, heads_of
from cmtmae_mm.tasks.tiles import HeightWidth
from cmtmae_mm.viz.masks import colours
from cmtmae_mm.weights.spec import EncoderSpec

STOCK_LOAD = {"type": "LoadImageFromFile"}  # mmseg's and mmdet's inferencers look for it by name


class DenseTask(Task):
    """Its model is a feature pyramid with heads, and predicts for one photo at a time."""

    lr = 1e-4
    muon_lr: ClassVar[float]  # of its new layers
    photos_at_once = 1
    output_layers: ClassVar[tuple[str, ...]]  # of its heads; they learn under AdamW, not Muon

    @property
    def palette(self) -> list[tuple[int, ...]]:
        return colours(len(self.classes))

    @classmethod
    def splits_in(cls, source: Path) -> dict[str, Split]:
        return splits_of(source, is_dense=True)

    @classmethod
    def notes_on(cls, samples: list[Sample]) -> list[str]:
        turned = sum(sample["turned"] for sample in samples)
        if not turned:
            return []
        return [
            f"{turned:,} photos are turned by their EXIF orientation. Their labels are taken to "
            "be drawn on the turned photo, as a viewer shows it."
        ]

    # The pyramid resizes an input of any size for its ViT.

    def patch_side(self, vit: EncoderSpec) -> int:
        return PIXELS_A_PATCH

    def smallest_side(self, vit: EncoderSpec) -> int:
        return PIXELS_A_PATCH

    def patch_grid(self, vit: EncoderSpec, size: HeightWidth) -> tuple[int, int]:
        return grid_for(size)

    def adjust_config(self, config: dict[str, Any], choices: ModelChoices) -> None:
        self._adjust_loaders(config)
        self._use_muon(config["optim_wrapper"], config["model"], choices.spec)
        config["find_unused_parameters"] = True  # a batch may have no objects

    def _adjust_loaders(self, config: dict[str, Any]) -> None:
        for loader in LOADER_SPLITS:
            del config[loader]["collate_fn"]  # the preprocessor pads and stacks the photos
            config[loader]["dataset"]["metainfo"] = {"palette": self.palette}
        for loader in ("val_dataloader", "test_dataloader"):
            config[loader]["batch_size"] = self.photos_at_once
        config["test_pipeline"] = [STOCK_LOAD, *config["test_pipeline"]]
        config["test_dataloader"]["dataset"]["pipeline"] = config["test_pipeline"]

    def _use_muon(self, wrapper: dict[str, Any], model: dict[str, Any], spec: EncoderSpec) -> None:
        """Gives the new layers to Muon, under which they learn far sooner."""
        wrapper["optimizer"] |= {"type": "mmpretrain.MuonAdamW", "ns_steps": 3}
        lr = wrapper["optimizer"]["lr"]
        new_parts = [*heads_of(model), "neck"]
        if not spec.is_timm:
            new_parts.append("backbone.pyramid")
        custom_keys = wrapper["paramwise_cfg"]["custom_keys"]
        for part in new_parts:
            custom_keys[f".{part}."] = {"lr_mult": self.muon_lr / lr, "muon": True}
        custom_keys[".backbone."] = {"muon": False}
        for layer in self.output_layers:
            if _has_part(model, layer.split(".")[:-1]):
                custom_keys[f".{layer}."] = {"lr_mult": HEAD_LR / lr}


def _has_part(config: dict[str, Any], path: list[str]) -> bool:
    for key in path:
        if key not in config:
            return False
        config = config[key]
    return True
