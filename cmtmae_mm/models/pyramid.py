"""Any encoder in ResNet-50's place."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.runner import Runner
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.data.pipelines import channel_orders, check_orders_agree, sections, type_name
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.downstream_checks import StridesHook
from cmtmae_mm.models.preprocessor import (
    Statistics,
    default_statistics,
    statistics_of,
    swaps_colours,
)
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.devices import unwrapped
from cmtmae_mm.weights.encoder_file import PYRAMID, read_encoder, without_task_parts
from cmtmae_mm.weights.spec import IMAGENET_MEAN, EncoderWeights

LEVELS = 4  # at strides 4, 8, 16 and 32
PIXELS_A_PATCH = 16
TAPPED_DEPTHS = (1 / 2, 3 / 4, 1)  # of the blocks whose outputs are used, as shares of the ViT
STEM_WIDTH = 32
WIDEST_STAGE = 256
STOCK_WEIGHTS = ("open-mmlab://", "torchvision://")


@MODELS.register_module()
class CMTMAEPyramid(CMTMAEViT):
    """Gives maps of the sizes that a ResNet gives, for any input size and any patch size.

    The ViT sees the input resized to one patch for every 16 pixels. A small ConvNet sees it whole,
    and each of its stages adds the ViT's features. As in a ResNet, each stage feeds the next, so a
    head that reads only some of the maps leaves no parameter idle.

    Args:
        encoder: Any ENCODER. It gives the weights, and the architecture unless `arch` does.
        out_channels: The widths of the maps at strides 4, 8, 16 and 32.
        out_indices: Which of them are returned.
        pretrained: mmseg hands its base config's ResNet to the backbone. That is not fetched.
        vit: `CMTMAEViT`'s options, such as `drop_path_rate`, `frozen_blocks` and `with_cp`.
    """

    def __init__(
        self,
        encoder: str | None = None,
        out_channels: Sequence[int] = (256, 512, 1024, 2048),
        out_indices: Sequence[int] = (0, 1, 2, 3),
        pretrained: str | None = None,
        **vit: Any,
    ) -> None:
        _check_levels(out_channels, out_indices)
        if pretrained and not pretrained.startswith(STOCK_WEIGHTS):
            raise UserError(f"Give {pretrained} as the backbone's `encoder`, not as `pretrained`.")
        has_two_sources = encoder and vit.get("init_cfg")
        is_described = encoder or vit.get("init_cfg") or "arch" in vit
        if has_two_sources or not is_described:
            raise UserError(
                "CMTMAEPyramid takes its weights from encoder=ENCODER. Give that, and no init_cfg."
            )
        if encoder:
            vit["init_cfg"] = {"type": "Pretrained", "checkpoint": str(encoder)}
        if encoder and "arch" not in vit:
            vit = read_encoder(encoder).spec.as_standard(channels=None).backbone_options() | vit
        super().__init__(out_type="featmap", **vit)
        self.out_indices = sorted({math.ceil(at * self.num_layers) - 1 for at in TAPPED_DEPTHS})
        token_width = len(self.out_indices) * self.embed_dims
        widths = out_channels[: max(out_indices) + 1]
        self.pyramid = Pyramid(self.in_channels, token_width, widths, out_indices)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        images = self.pyramid.inputs(images).contiguous(memory_format=torch.channels_last)
        (token_map,) = self.token_maps(images)
        return self.pyramid(images, token_map)

    def token_maps(self, images: Tensor) -> tuple[Tensor]:
        """Returns one map of the ViT's tokens, with three blocks' outputs side by side."""
        size = [self.patch_size * patches for patches in grid_for(images.shape[-2:])]
        maps = super().forward(F.interpolate(images, size, mode="bilinear"))
        *earlier, last = [block_map.permute(0, 2, 3, 1) for block_map in maps]  # channels last
        normed = [F.layer_norm(tokens, [self.embed_dims]) for tokens in earlier]
        return (torch.cat([*normed, last], dim=-1).permute(0, 3, 1, 2),)

    def load_pretrained(self, weights: EncoderWeights, source: str | Path) -> str:
        summary = super().load_pretrained(without_task_parts(weights, source), source)
        self.expect_inputs(default_statistics(self.in_channels), is_bgr=False)
        return summary

    def expect_inputs(self, statistics: Statistics, is_bgr: bool) -> None:
        """Sets how the images that it is given were normalised, and in which order of colours."""
        spec = self.spec()
        self.pyramid.inputs.set(statistics, is_bgr, Statistics(spec.mean, spec.std))

    def join_runner(self, runner: Runner) -> None:
        """The saved config gets the architecture, so that a checkpoint needs no encoder file."""
        for section in sections(runner.cfg.get("model")):
            if type_name(section) == type(self).__name__:
                section.update(self.spec().backbone_options())
        optim_wrapper = runner.cfg.get("optim_wrapper") or {}
        if type_name(optim_wrapper.get("optimizer")) == "SGD":
            warn("A ViT learns poorly under SGD. docs/downstream.md has an optimiser for it.")
        runner.register_hook(PyramidInputsHook(self))
        runner.register_hook(StridesHook())

    def _not_pretrained(self) -> tuple[str, ...]:
        return (*super()._not_pretrained(), PYRAMID)


def grid_for(size: Sequence[int]) -> tuple[int, int]:
    """Returns the ViT's grid for an input of this height and width. An exporter can trace it."""
    rows, columns = [(side + PIXELS_A_PATCH - 1) // PIXELS_A_PATCH for side in size]
    return rows, columns


def _check_levels(channels: Sequence[int], indices: Sequence[int]) -> None:
    if not isinstance(channels, list | tuple) or len(channels) != LEVELS:
        raise UserError(f"out_channels is {channels}; give one for each of the {LEVELS} strides.")
    is_list = isinstance(indices, list | tuple) and len(indices) > 0
    if not is_list or not all(index in range(LEVELS) for index in indices):
        raise UserError(f"out_indices is {indices}; give a list from 0 to {LEVELS - 1}.")


class Pyramid(nn.Module):
    """The new layers: a stem, stages that each halve the map, and the outputs of `levels`."""

    def __init__(
        self, in_channels: int, token_width: int, widths: Sequence[int], levels: Sequence[int]
    ) -> None:
        super().__init__()
        self.levels = tuple(levels)
        self.inputs = Renormalise(in_channels)
        self.stem = _normed_conv(in_channels, STEM_WIDTH, size=3, stride=2)

        stage_widths = [min(width, WIDEST_STAGE) for width in widths]
        self.stages = nn.ModuleList()
        for finer_width, width in pairwise([STEM_WIDTH, *stage_widths]):
            self.stages.append(ConvStage(finer_width, width, token_width))

        self.widen = nn.ModuleList()
        for level in levels:
            if stage_widths[level] < widths[level]:
                self.widen.append(_normed_conv(stage_widths[level], widths[level], size=1))
            else:
                self.widen.append(nn.Identity())

    def forward(self, images: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        x = self.stem(images)
        maps = []
        for stage in self.stages:
            x = stage(x, tokens)
            maps.append(x)
        outputs = zip(self.widen, self.levels, strict=True)
        return tuple(widen(maps[level]) for widen, level in outputs)


class ConvStage(nn.Module):
    """Halves the finer map, adds the ViT's tokens at that size, and refines the sum."""

    def __init__(self, finer_width: int, width: int, token_width: int) -> None:
        super().__init__()
        self.halve = _normed_conv(finer_width, width, size=3, stride=2)
        self.project = nn.Conv2d(token_width, width, 1)
        self.norm = _group_norm(width)
        self.refine = _normed_conv(width, width, size=3)

    def forward(self, finer: Tensor, tokens: Tensor) -> Tensor:
        halved = self.halve(F.gelu(finer))
        added = F.interpolate(self.project(tokens), halved.shape[-2:], mode="bilinear")
        joined = self.norm(halved + added)
        return joined + self.refine(F.gelu(joined))


def _normed_conv(in_channels: int, width: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, width, size, stride, padding=size // 2)
    return nn.Sequential(conv, _group_norm(width))


def _group_norm(width: int) -> nn.Module:
    """Each group has two channels or more, so that a map of one pixel can be normalised."""
    groups = math.gcd(8, width // 2) if width % 2 == 0 else 1
    return nn.GroupNorm(groups, width)


class Renormalise(nn.Module):
    """Turns a preprocessor's colours and normalisation into the encoder's. It is saved too."""

    order: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("order", torch.arange(channels))
        self.register_buffer("scale", torch.ones(channels, 1, 1))
        self.register_buffer("shift", torch.zeros(channels, 1, 1))

    def set(self, preprocessor: Statistics, is_bgr: bool, encoder: Statistics) -> None:
        order = torch.arange(len(self.order))
        if is_bgr and len(order) == 3:
            order = order.flip(0)
        mean, std = torch.tensor(preprocessor)[:, order]
        encoder_mean, encoder_std = torch.tensor(encoder)
        self.order.copy_(order)
        self.scale.copy_((std / encoder_std).view(-1, 1, 1))
        self.shift.copy_(((mean - encoder_mean) / encoder_std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return torch.addcmul(self.shift, images[:, self.order], self.scale)


class PyramidInputsHook(Hook):
    """Tells the backbone what the run's pipelines and preprocessor make of an image."""

    priority = "HIGHEST"

    def __init__(self, backbone: CMTMAEPyramid) -> None:
        self.backbone = backbone

    def before_train(self, runner: Runner) -> None:
        self._follow(runner, ("train", "val"))

    def before_val(self, runner: Runner) -> None:
        self._follow(runner, ("val",))

    def before_test(self, runner: Runner) -> None:
        self._follow(runner, ("test",))

    def _follow(self, runner: Runner, splits: Sequence[str]) -> None:
        model = unwrapped(runner.model)
        if isinstance(model, BaseTTAModel):
            model = model.module
        preprocessor = model.data_preprocessor
        swaps = swaps_colours(preprocessor)
        if swaps is None:
            raise UserError(
                f"CMTMAEPyramid cannot tell what {type(preprocessor).__name__} does to colours. "
                "Use the library's usual data preprocessor, or a subclass of it."
            )
        orders = channel_orders({split: runner.cfg.get(f"{split}_dataloader") for split in splits})
        check_orders_agree(orders)
        statistics = statistics_of(preprocessor, self.backbone.in_channels)
        if orders == {"unknown"} and not swaps and self.backbone.in_channels == 3:
            is_bgr = _is_bgr_mean(statistics.mean)
        else:
            pipeline_gives_bgr = "RGB" not in orders
            is_bgr = pipeline_gives_bgr != swaps
        self.backbone.expect_inputs(statistics, is_bgr)


def _is_bgr_mean(mean: Sequence[float]) -> bool:
    """Where the pipeline does not show the order of the colours, ImageNet's mean may."""

    def is_near(other: Sequence[float]) -> bool:
        return all(abs(a - b) < 0.01 for a, b in zip(mean, other, strict=True))

    if is_near(IMAGENET_MEAN):
        return False
    if is_near(IMAGENET_MEAN[::-1]):
        return True
    raise UserError(
        "CMTMAEPyramid cannot tell whether the pipeline gives RGB or BGR. Give the data "
        "preprocessor ImageNet's mean in the pipeline's order; the backbone converts from there."
    )
