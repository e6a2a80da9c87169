"""Checks, under any runner, that the model around a student fits it."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import BaseDataPreprocessor
from mmengine.runner import Runner
from torch import Tensor, nn

from cmtmae_mm.data.pipelines import channel_orders
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.preprocessor import normalisation_mismatch, swaps_colours
from cmtmae_mm.runtime.devices import unwrapped
from cmtmae_mm.weights.spec import EncoderSpec


def check_encoder_inputs(
    spec: EncoderSpec, runner: Runner, split: str, checkpoint_config: dict[str, Any]
) -> None:
    """Refuses colours or a normalisation that the encoder was not trained with.

    Args:
        checkpoint_config: The config of the checkpoint that the run has loaded, if any.
    """
    preprocessor = unwrapped(runner.model).data_preprocessor
    swaps = swaps_colours(preprocessor)
    if swaps is None and type(preprocessor) is not BaseDataPreprocessor:
        return  # what it does is not known
    key = _preprocessor_key(runner.cfg)
    mismatch = normalisation_mismatch(spec, preprocessor, key)
    if mismatch:
        raise UserError(mismatch)
    gets_bgr = spec.channels == 3 and _gives_bgr(runner.cfg, split, bool(swaps))
    if gets_bgr and not _trained_on_bgr(checkpoint_config):
        option = "to_rgb" if hasattr(preprocessor, "to_rgb") else "bgr_to_rgb"
        raise UserError(
            f"The encoder takes RGB, and would get BGR from {split}_dataloader. "
            f"Add --cfg-options {key}.{option}={not swaps}"
        )


def _preprocessor_key(config: Any) -> str:
    """Returns where the preprocessor is set. The top level counts only if the model has none."""
    is_in_model = "data_preprocessor" in config.get("model", {})
    is_at_top = "data_preprocessor" in config and not is_in_model
    return "data_preprocessor" if is_at_top else "model.data_preprocessor"


def _gives_bgr(config: Any, split: str, preprocessor_swaps: bool) -> bool:
    """Returns whether a split's images reach the model as BGR."""
    loader = config.get(f"{split}_dataloader") or {}
    orders = channel_orders(loader.get("dataset", {}))
    return "RGB" in orders if preprocessor_swaps else "BGR" in orders


def _trained_on_bgr(config: dict[str, Any]) -> bool:
    """Returns whether the run of this config learnt from BGR, so that its model expects that."""
    in_model = config.get("model", {}).get("data_preprocessor")
    preprocessor = in_model or config.get("data_preprocessor")
    if not preprocessor or "mean" not in preprocessor:
        return False
    swaps = any(preprocessor.get(option) for option in ("to_rgb", "bgr_to_rgb", "rgb_to_bgr"))
    return _gives_bgr(config, "train", swaps)


class StridesHook(Hook):
    """Compares the strides that a detector's heads assume with those of the first batch's maps."""

    def before_train(self, runner: Runner) -> None:
        model = unwrapped(runner.model)
        self.assumed = dict(_assumed_strides(model))
        if runner.iter or not self.assumed or not hasattr(model, "backbone"):
            return
        maker_of_maps = getattr(model, "neck", None) or model.backbone
        self._handles = [
            model.backbone.register_forward_pre_hook(self._note_input_height),
            maker_of_maps.register_forward_hook(self._check_once),
        ]

    def _note_input_height(self, backbone: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._input_height = inputs[0].shape[-2]

    def _check_once(self, module: nn.Module, inputs: Any, maps: Sequence[Tensor]) -> None:
        for handle in self._handles:
            handle.remove()
        heights = [level.shape[-2] for level in maps]
        wrong = [key for key, strides in self.assumed.items() if not self._fit(strides, heights)]
        if not wrong:
            return
        finest_stride = self._input_height / max(heights)
        halvings = [round(math.log2(max(heights) / height)) for height in heights]
        actual = [finest_stride * 2**count for count in halvings]
        raise UserError(
            f"The feature maps have strides {_strides_text(actual)}, but model.{wrong[0]} is "
            f"{_strides_text(self.assumed[wrong[0]])}.\n"
            f"Set {', '.join(wrong)} to the maps' strides. "
            "The neck mmpretrain.SimplePyramid gives five, from a quarter of the patch size up."
        )

    def _fit(self, strides: Sequence[float], heights: Sequence[int]) -> bool:
        """Layers round a map's size up or down. A head may read the first maps only."""
        levels = zip(strides, heights, strict=False)
        return all(abs(self._input_height / stride - height) < 1 for stride, height in levels)


def _assumed_strides(model: nn.Module) -> Iterator[tuple[str, list[float]]]:
    """Yields the config key and the vertical strides of anchors, points and region extractors."""
    for name, module in model.named_modules():
        if hasattr(module, "prior_generator"):
            has_anchors = hasattr(module.prior_generator, "base_anchors")
            key = "anchor_generator.strides" if has_anchors else "strides"
            yield f"{name}.{key}", [vertical for _, vertical in module.prior_generator.strides]
        elif hasattr(module, "featmap_strides") and re.search("(bbox|mask)_roi_extractor", name):
            yield f"{name}.featmap_strides", list(module.featmap_strides)


def _strides_text(strides: Sequence[float]) -> str:
    return ", ".join(f"{stride:.3g}" for stride in strides)
