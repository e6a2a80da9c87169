"""Runs a timm backbone before any training, to measure it and to learn what it cannot do."""

from dataclasses import asdict, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from cmtmae_mm.downstream.timm_backbone import TimmBackbone, UnfitSize
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.kernels import flop_formulas
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import first_layers

ANOTHER_START = "Start from another network, such as timm/resnet18.a1_in1k."


class Trial(NamedTuple):
    maps: tuple[tuple[int, int], ...]  # the channels and the stride of each
    work: float  # in multiply-adds for one image


def choose_size(
    start: EncoderSpec, task: str, size: tuple[int, int], is_given: bool
) -> EncoderSpec:
    """Returns the start at `size`, or at its own if it takes no other and the user gave none."""
    backbone = _build(start)
    if task == "detect":
        _check_takes_any_size(backbone)
    try:
        _run(backbone, size)
    except UnfitSize as error:
        _run(backbone, start.image_size)  # so that the advice below holds
        if not is_given:
            return start
        height, width = start.image_size
        raise UserError(f"{error} Give --image-size {height}x{width}, its own.") from error
    return replace(start, grid=size)


def try_out(spec: EncoderSpec) -> Trial:
    backbone = _build(spec)
    with FlopCounterMode(display=False, custom_mapping=flop_formulas()) as counter:
        maps = _run(backbone, spec.image_size)
    strides = [stage["reduction"] for stage in backbone.timm_model.feature_info][-len(maps) :]
    channels = [each.shape[1] for each in maps]
    return Trial(tuple(zip(channels, strides, strict=True)), counter.get_total_flops() / 2)


def _build(spec: EncoderSpec) -> TimmBackbone:
    backbone = TimmBackbone(asdict(spec), "maps").eval()
    if spec.channels != 3:
        weights = backbone.state_dict()
        inputs = [weights[name].shape[1] if name in weights else 0 for name in first_layers(spec)]
        if set(inputs) != {spec.channels}:
            raise UserError(
                f"{backbone.model_name} does not begin with a convolution over the bands, so it "
                f"cannot take {spec.channels}.\nChoose three with --bands, or start from a ResNet."
            )
    return backbone


def _run(backbone: TimmBackbone, size: tuple[int, int]) -> tuple[Tensor, ...]:
    try:
        with torch.no_grad():
            return backbone(torch.zeros(1, backbone.spec.channels, *size))
    except Exception as error:  # each of timm's families fails in its own way
        cause = first_line(error.__cause__ or error)
        raise UnfitSize(
            f"{backbone.model_name} cannot take {size[0]}x{size[1]} px ({cause})."
        ) from error


def _check_takes_any_size(backbone: TimmBackbone) -> None:
    """A detector keeps each photo's shape, and pads it only to the coarsest stride."""
    stride = backbone.timm_model.feature_info[-1]["reduction"]
    try:
        _run(backbone, (3 * stride, 5 * stride))
    except UnfitSize as error:
        raise UserError(
            f"{backbone.model_name} takes only certain input sizes, and a detector's follow the "
            f"photos.\n{ANOTHER_START}"
        ) from error
