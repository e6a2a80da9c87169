"""Serve mmcv's commonest operators from torch and torchvision where its compiled ones are absent.

Importing this module installs the stand-in. The package does so if mmdet or mmseg is installed.
Can go when full mmcv has wheels for current torch.
"""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
import torchvision
from mmcv.cnn.bricks import transformer
from torch import Tensor
from torch.autograd.functional import vjp

from cmtmae_mm.errors import UserError

AVERAGE_POOLING = 1


def _refuse(what: str) -> NoReturn:
    raise UserError(
        f"{what} needs full mmcv with its compiled operators; docs/downstream.md says how to "
        "build it. Without it only NMS, average-pooled RoIAlign, sigmoid focal loss and deformable "
        "attention are served."
    )


def _focal_loss(logits: Tensor, labels: Tensor, weight: Tensor, **options: float) -> Tensor:
    """Of each row and class. A label past the last class is the background."""
    classes = torch.arange(logits.shape[1], device=logits.device)
    truth = (labels[:, None] == classes).float()
    losses = torchvision.ops.sigmoid_focal_loss(logits.float(), truth, **options)
    return losses * weight[labels, None] if weight.numel() else losses


def _deformable_attention(shapes: Tensor, value: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """mmcv's own version for CPUs, which runs anywhere."""
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    return multi_scale_deformable_attn_pytorch(value, shapes, places, weights)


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

    @staticmethod
    def sigmoid_focal_loss_forward(
        logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, **options: float
    ) -> None:
        output.copy_(_focal_loss(logits, labels, weight, **options))

    @staticmethod
    def sigmoid_focal_loss_backward(
        logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, **options: Any
    ) -> None:
        loss = partial(_focal_loss, labels=labels, weight=weight, **options)
        grad_input.copy_(vjp(loss, logits, torch.ones_like(logits, dtype=torch.float32))[1])

    @staticmethod
    def ms_deform_attn_forward(
        value: Tensor, shapes: Tensor, _: Tensor, places: Tensor, weights: Tensor, **options: int
    ) -> Tensor:
        return _deformable_attention(shapes, value, places, weights)

    @staticmethod
    def ms_deform_attn_backward(*tensors: Tensor, **options: int) -> None:
        value, shapes, _, places, weights, grad_output, *results = tensors
        attention = partial(_deformable_attention, shapes)
        _, gradients = vjp(attention, (value, places, weights), grad_output)
        for result, gradient in zip(results, gradients, strict=True):
            result.copy_(gradient)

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
