"""Serve mmcv's NMS and RoIAlign from torchvision where its compiled operators are absent.

Importing this module installs the stand-in. The package does so if mmdet or mmseg is installed.
Can go when full mmcv has wheels for current torch.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
import torchvision
from mmcv.cnn.bricks import transformer
from torch import Tensor

from cmtmae_mm.errors import UserError

AVERAGE_POOLING = 1


def _refuse(what: str) -> NoReturn:
    raise UserError(
        f"{what} needs full mmcv with its compiled operators; docs/downstream.md says how to "
        "build it. Without it only NMS and average-pooled RoIAlign are served."
    )


class TorchvisionOps(ModuleType):
    """Has the signatures of `mmcv._ext`, which writes its results into the tensors given."""

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        if offset:
            _refuse("NMS with offset=1")
        return torchvision.ops.nms(boxes.float(), scores.float(), iou_threshold)

    @staticmethod
    def roi_align_forward(
        features: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **options: Any
    ) -> None:
        if options["pool_mode"] != AVERAGE_POOLING:
            _refuse("RoIAlign with pool_mode='max'")
        pooled = torchvision.ops.roi_align(
            features,
            rois.to(features.dtype),
            (options["aligned_height"], options["aligned_width"]),
            options["spatial_scale"],
            options["sampling_ratio"],
            options["aligned"],
        )
        output.copy_(pooled)

    @staticmethod
    def roi_align_backward(
        grad: Tensor, rois: Tensor, _y: Tensor, _x: Tensor, grad_input: Tensor, **options: Any
    ) -> None:
        spread = torch.ops.torchvision._roi_align_backward(
            grad.float(),
            rois.float(),
            options["spatial_scale"],
            options["aligned_height"],
            options["aligned_width"],
            *grad_input.shape,
            options["sampling_ratio"],
            options["aligned"],
        )
        grad_input.copy_(spread)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        """`mmcv.ops` checks on import that every operator exists, so refuse only when called."""
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _refuse(f"The operator `{name}`")


if importlib.util.find_spec("mmcv._ext") is None:
    stand_in = TorchvisionOps("mmcv._ext")
    stand_in.__spec__ = ModuleSpec("mmcv._ext", loader=None)  # mmengine still sees no full mmcv
    sys.modules["mmcv._ext"] = stand_in
    # mmcv re-exports this class only if its operators were there at import, and mmdet needs it.
    transformer.MultiScaleDeformableAttention = importlib.import_module(
        "mmcv.ops"
    ).MultiScaleDeformableAttention
