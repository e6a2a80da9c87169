"""Checks, under any runner, that the model around a student fits it."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from mmengine.hooks import Hook
from mmengine.model import BaseDataPreprocessor
from mmengine.runner import Runner
from torch import Tensor, nn

from cmtmae_mm.data.pipelines import channel_orders
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.preprocessor import normalisation_mismatch, swaps_colours
from cmtmae_mm.runtime.devices import unwrapped
from cmtmae_mm.weights.config_text import parse_config

if TYPE_CHECKING:
    from cmtmae_mm.models.student import Student


class EncoderInputsHook(Hook):
    """Refuses colours or a normalisation that the loaded encoder was not trained with."""

    priority = "HIGHEST"

    def __init__(self, student: "Student") -> None:
        self.student = student
        self.trained_config: dict[str, Any] = {}

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.trained_config = parse_config(checkpoint.get("meta", {}).get("cfg", ""))

    def before_train(self, runner: Runner) -> None:
        self._check(runner, "train")
        self._check(runner, "val")

    def before_val(self, runner: Runner) -> None:
        self._check(runner, "val")

    def before_test(self, runner: Runner) -> None:
        self._check(runner, "test")

    def _check(self, runner: Runner, split: str) -> None:
        spec, preprocessor = self.student.loaded_spec, unwrapped(runner.model).data_preprocessor
        swaps = swaps_colours(preprocessor)
        if spec is None or (swaps is None and type(preprocessor) is not BaseDataPreprocessor):
            return  # no encoder was loaded, or the preprocessor's ways are not known
        key = _preprocessor_key(runner.cfg)
        orders = _pipeline_orders(runner.cfg, split)
        if mismatch := normalisation_mismatch(spec, preprocessor, key):
            raise UserError(mismatch)
        if spec.channels == 3 and _gives_bgr(orders, bool(swaps)) and not self._trained_on_bgr():
            option = "to_rgb" if hasattr(preprocessor, "to_rgb") else "bgr_to_rgb"
            raise UserError(
                f"The encoder takes RGB, and would get BGR from {split}_dataloader. "
                f"Add --cfg-options {key}.{option}={not swaps}"
            )

    def _trained_on_bgr(self) -> bool:
        """Whether the loaded checkpoint learnt from BGR, and so still expects that."""
        config = self.trained_config
        stock = config.get("model", {}).get("data_preprocessor") or config.get("data_preprocessor")
        if not stock or "mean" not in stock:
            return False
        swaps = any(stock.get(option) for option in ("to_rgb", "bgr_to_rgb", "rgb_to_bgr"))
        return _gives_bgr(_pipeline_orders(config, "train"), swaps)


def _preprocessor_key(config: Any) -> str:
    """mmengine reads the top-level one only if the model has none."""
    is_in_model = "data_preprocessor" in config.get("model", {})
    is_at_top = "data_preprocessor" in config and not is_in_model
    return "data_preprocessor" if is_at_top else "model.data_preprocessor"


def _pipeline_orders(config: Any, split: str) -> set[str]:
    return channel_orders((config.get(f"{split}_dataloader") or {}).get("dataset", {}))


def _gives_bgr(pipeline_orders: set[str], swaps: bool) -> bool:
    return ("RGB" if swaps else "BGR") in pipeline_orders


class StridesHook(Hook):
    """Compares the strides that a detector's heads assume with those of the first batch's maps."""

    def before_train(self, runner: Runner) -> None:
        model = unwrapped(runner.model)
        self.assumed = dict(_assumed_strides(model))
        if runner.iter or not self.assumed or not hasattr(model, "backbone"):
            return
        last = getattr(model, "neck", None) or model.backbone
        self._handles = [
            model.backbone.register_forward_pre_hook(self._note_height),
            last.register_forward_hook(self._check),
        ]

    def _note_height(self, backbone: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._height = inputs[0].shape[-2]

    def _check(self, module: nn.Module, inputs: Any, maps: Sequence[Tensor]) -> None:
        for handle in self._handles:
            handle.remove()
        rows = [level.shape[-2] for level in maps]
        wrong = [key for key, strides in self.assumed.items() if not self._fit(strides, rows)]
        if not wrong:
            return
        finest = self._height / max(rows)
        actual = [finest * 2 ** round(math.log2(max(rows) / count)) for count in rows]
        raise UserError(
            f"The feature maps have strides {_listed(actual)}, but model.{wrong[0]} is "
            f"{_listed(self.assumed[wrong[0]])}.\nSet {', '.join(wrong)} to the maps' strides. "
            "The neck mmpretrain.SimplePyramid gives five, from a quarter of the patch size up."
        )

    def _fit(self, strides: Sequence[float], rows: Sequence[int]) -> bool:
        """Layers round a map's size up or down. A head may read the first maps only."""
        pairs = zip(strides, rows, strict=False)
        return all(abs(self._height / stride - count) < 1 for stride, count in pairs)


def _assumed_strides(model: nn.Module) -> Iterator[tuple[str, list[float]]]:
    """The vertical strides of anchors, points and region extractors, each under its config key."""
    for name, module in model.named_modules():
        if hasattr(module, "prior_generator"):
            has_anchors = hasattr(module.prior_generator, "base_anchors")
            key = "anchor_generator.strides" if has_anchors else "strides"
            yield f"{name}.{key}", [vertical for _, vertical in module.prior_generator.strides]
        elif hasattr(module, "featmap_strides") and re.search("(bbox|mask)_roi_extractor", name):
            yield f"{name}.featmap_strides", list(module.featmap_strides)


def _listed(strides: Sequence[float]) -> str:
    return ", ".join(f"{stride:.3g}" for stride in strides)
