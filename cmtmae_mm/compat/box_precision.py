"""Keeps the boxes of mmdet's detectors exact under mixed precision.

mmdet gives anchors and regions the type of the features, and bf16 holds a coordinate beyond 512
only to the nearest 4 pixels. Can go when mmdet keeps its boxes in fp32.
"""

from typing import Any

from mmengine.utils import apply_to
from torch import Tensor, nn


def keep_boxes_in_fp32(model: nn.Module) -> None:
    """Has a detector's neck and heads return fp32. Their layers still run in mixed precision."""
    is_detector = hasattr(model, "roi_head") or hasattr(model, "bbox_head")
    if not is_detector:
        return
    for name, module in model.named_modules():
        if name == "neck" or name.endswith("_head"):
            module.register_forward_hook(_to_fp32)


def _to_fp32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return apply_to(outputs, _is_half_precision, Tensor.float)


def _is_half_precision(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() == 2
