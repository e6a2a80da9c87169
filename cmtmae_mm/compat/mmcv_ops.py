"""Serves mmcv's commonest operators from torch and torchvision where its compiled ones are absent.

Importing this module installs the stand-in. The package does so if mmdet or mmseg is installed.
Can go when full mmcv has wheels for current torch.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

import torch
import torchvision
from mmcv.cnn.bricks import transformer
from torch import Tensor
from torch.autograd.functional import vjp

from cmtmae_mm.errors import UserError

COMPILED_MODULE = "mmcv._ext"
AVERAGE_POOLING = 1  # mmcv's number for that `pool_mode`


class TorchvisionOps(ModuleType):
    """A module with the signatures of `mmcv._ext`, which fills the tensors that it is given."""

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        if offset:
            _refuse("NMS with offset=1")
        return torchvision.ops.nms(boxes.float(), scores.float(), iou_threshold)

    @staticmethod
    def roi_align_forward(
        features: Tensor,
        rois: Tensor,
        output: Tensor,
        argmax_y: Tensor,
        argmax_x: Tensor,
        **options: Any,
    ) -> None:
        if options["pool_mode"] != AVERAGE_POOLING:
            _refuse("RoIAlign with pool_mode='max'")
        pooled = torchvision.ops.roi_align(
            features,
            rois.to(features.dtype),
            output_size=(options["aligned_height"], options["aligned_width"]),
            spatial_scale=options["spatial_scale"],
            sampling_ratio=options["sampling_ratio"],
            aligned=options["aligned"],
        )
        output.copy_(pooled)

    @staticmethod
    def roi_align_backward(
        grad_output: Tensor,
        rois: Tensor,
        argmax_y: Tensor,
        argmax_x: Tensor,
        grad_input: Tensor,
        **options: Any,
    ) -> None:
        gradient = torch.ops.torchvision._roi_align_backward(
            grad_output.float(),
            rois.float(),
            options["spatial_scale"],
            options["aligned_height"],
            options["aligned_width"],
            *grad_input.shape,
            options["sampling_ratio"],
            options["aligned"],
        )
        grad_input.copy_(gradient)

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
        _, gradient = vjp(loss, logits, torch.ones_like(logits, dtype=torch.float32))
        grad_input.copy_(gradient)

    @staticmethod
    def ms_deform_attn_forward(
        value: Tensor,
        level_shapes: Tensor,
        level_starts: Tensor,
        locations: Tensor,
        weights: Tensor,
        **options: int,
    ) -> Tensor:
        return _deformable_attention(level_shapes, value, locations, weights)

    @staticmethod
    def ms_deform_attn_backward(
        value: Tensor,
        level_shapes: Tensor,
        level_starts: Tensor,
        locations: Tensor,
        weights: Tensor,
        grad_output: Tensor,
        *grad_inputs: Tensor,
        **options: int,
    ) -> None:
        attention = partial(_deformable_attention, level_shapes)
        _, gradients = vjp(attention, (value, locations, weights), grad_output)
        for grad_input, gradient in zip(grad_inputs, gradients, strict=True):
            grad_input.copy_(gradient)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        """Returns an operator that refuses when called. `mmcv.ops` needs them all to exist."""
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _refuse(f"The operator `{name}`")


def _refuse(what: str) -> NoReturn:
    raise UserError(
        f"{what} needs full mmcv with its compiled operators; docs/downstream.md says how to "
        "build it. Without it only NMS, average-pooled RoIAlign, sigmoid focal loss and deformable "
        "attention are served."
    )


def _focal_loss(logits: Tensor, labels: Tensor, weight: Tensor, **options: float) -> Tensor:
    """Returns the loss of each row and class. A label past the last class is the background."""
    classes = torch.arange(logits.shape[1], device=logits.device)
    one_hot = (labels[:, None] == classes).float()
    losses = torchvision.ops.sigmoid_focal_loss(logits.float(), one_hot, **options)
    return losses * weight[labels, None] if weight.numel() else losses


def _deformable_attention(
    level_shapes: Tensor, value: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """Calls mmcv's own version for CPUs, which runs on any device."""
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    return multi_scale_deformable_attn_pytorch(value, level_shapes, locations, weights)


def _install_stand_in() -> None:
    stand_in = TorchvisionOps(COMPILED_MODULE)
    # Without a loader, mmengine still sees no full mmcv.
    stand_in.__spec__ = ModuleSpec(COMPILED_MODULE, loader=None)
    sys.modules[COMPILED_MODULE] = stand_in

    # mmcv re-exports this class only if its operators were there at import, and mmdet needs it.
    from mmcv.ops import MultiScaleDeformableAttention

    transformer.MultiScaleDeformableAttention = MultiScaleDeformableAttention


if find_spec(COMPILED_MODULE) is None:
    _install_stand_in()
