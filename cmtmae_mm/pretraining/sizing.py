"""Chooses a run's model, batch and length for the number of images and the machine."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.config import Config
from mmengine.utils import to_2tuple

from cmtmae_mm.data.sampler import StepSampler
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.runtime.devices import GIB, auto_precision
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import EncoderSpec


class ModelSize(NamedTuple):
    """One of the choices of `--model`."""

    name: str
    tag: str  # in the names of its shipped configs
    width: int
    crop_mib: int  # of bf16 activations for each masked crop, at the configs' input size
    state_gib: int  # of the weights, gradients, optimiser, momentum encoder and teacher
    largest_batch: int
    crops_seen: int  # the usual length of a run, in masked crops


MINI = ModelSize(
    "mini", "mini", width=192, crop_mib=4, state_gib=0, largest_batch=64, crops_seen=96_000
)
SMALL = ModelSize(
    "small", "s", width=384, crop_mib=16, state_gib=1, largest_batch=1024, crops_seen=20_000_000
)
BASE = ModelSize(
    "base", "b", width=768, crop_mib=45, state_gib=3, largest_batch=4096, crops_seen=100_000_000
)
LARGE = ModelSize(
    "large", "l", width=1024, crop_mib=73, state_gib=9, largest_batch=4096, crops_seen=100_000_000
)
SIZES = {size.name: size for size in (MINI, SMALL, BASE, LARGE)}

IMAGES_FOR_BASE, MEMORY_FOR_BASE = 100_000, 20 * GIB
SMALLEST_BATCH, STEPS_AN_EPOCH = 64, 200
CPU_MEMORY = 4 * GIB  # that a run on a CPU plans with
USABLE_MEMORY_SHARE = 0.7
MOST_RAISED_WARMUP = 0.2  # the share of a short stage that `fewest_warmup_steps` may take


class RunInputs(NamedTuple):
    """All that a recipe is fitted to, besides the machine."""

    request: PretrainRequest
    size: ModelSize
    start: EncoderSpec | None  # of `--init`
    image_count: int
    image_options: ImageOptions
    channels: int
    work_dir: Path


class RecipeDefaults(NamedTuple):
    """What a recipe takes where the request leaves the choice open."""

    student: EncoderSpec | None  # None keeps the backbone of the recipe's configs
    batch: int
    crops_seen: float
    most_images: int
    most_epochs: int = 800
    fewest_warmup_steps: int = 50  # to get past the optimiser's first noisy steps


class StageLength(NamedTuple):
    epochs: float
    steps: int
    warmup: float  # a share of the steps


class Sizing(NamedTuple):
    """The sizes of a run, as the request and the recipe's defaults settle them."""

    backbone: dict[str, Any]  # the student's options
    grid: Grid
    images: int  # that are trained on
    batch: int  # images in a step, over all devices
    accumulation: int
    precision: str
    stage1: StageLength
    stage2: StageLength

    @property
    def epochs(self) -> float:
        return self.stage1.epochs + self.stage2.epochs


def choose_size(request: PretrainRequest, start: EncoderSpec | None, images: int) -> ModelSize:
    """Returns the size that was asked for, or else the start's, or the one for this machine."""
    if request.model:
        check_choice("--model", request.model, SIZES)
        size = SIZES[request.model]
        if start and start.width != size.width:
            raise UserError(f"{request.init} is not a {size.name} model. Leave out --model.")
        return size
    if start:
        return min(SIZES.values(), key=lambda size: abs(size.width - start.width))
    if not torch.cuda.is_available():
        return MINI
    if images >= IMAGES_FOR_BASE and _device_memory() >= MEMORY_FOR_BASE:
        return BASE
    return SMALL


def usual_batch(inputs: RunInputs) -> int:
    """Returns a batch that leaves about `STEPS_AN_EPOCH`, with a power of two on each device."""
    devices = inputs.request.devices
    batch = max(SMALLEST_BATCH, inputs.image_count // STEPS_AN_EPOCH)
    batch = min(batch, inputs.size.largest_batch)
    per_device = max(1, batch // devices)
    return devices * 2 ** int(math.log2(per_device))


def size_run(inputs: RunInputs, defaults: RecipeDefaults, first: Config, second: Config) -> Sizing:
    """Settles the sizes for a recipe's two configs. Their lengths keep their proportion."""
    request = inputs.request
    image_size, patch_size = first.model.backbone.img_size, first.model.backbone.patch_size
    backbone = {"img_size": image_size, "patch_size": patch_size}
    if defaults.student:
        backbone = defaults.student.backbone_options()
    backbone["img_size"] = tuple(request.image_size or to_2tuple(backbone["img_size"]))
    grid = chosen_grid(backbone["img_size"], backbone["patch_size"])

    batch = request.batch_size or defaults.batch
    precision = request.precision or auto_precision()
    relative_patches = math.prod(grid) / (image_size // patch_size) ** 2
    most_crops = _crops_that_fit(inputs.size, relative_patches, precision)

    images = inputs.image_count if request.epochs else min(inputs.image_count, defaults.most_images)
    epochs = request.epochs or _default_epochs(defaults, images, batch)
    shipped_epochs = first.train_cfg.max_epochs + second.train_cfg.max_epochs

    def length_of(config: Config) -> StageLength:
        stage_epochs = epochs * (config.train_cfg.max_epochs / shipped_epochs)
        steps = StepSampler(images, batch, stage_epochs, seed=0).steps
        least_warmup = min(MOST_RAISED_WARMUP, defaults.fewest_warmup_steps / steps)
        warmup = max(config.param_scheduler.warmup, least_warmup)
        return StageLength(stage_epochs, steps, round(warmup, 4))

    return Sizing(
        backbone=backbone,
        grid=grid,
        images=images,
        batch=batch,
        accumulation=_accumulation(batch // request.devices, most_crops),
        precision=precision,
        stage1=length_of(first),
        stage2=length_of(second),
    )


def _default_epochs(defaults: RecipeDefaults, images: int, batch: int) -> int:
    crops_an_epoch = batch * StepSampler(images, batch, epochs=1, seed=0).steps_per_epoch
    epochs = round(defaults.crops_seen / crops_an_epoch)
    return max(1, min(defaults.most_epochs, epochs))


def _crops_that_fit(size: ModelSize, relative_patches: float, precision: str) -> float:
    """Estimates how many crops one device can train on at once."""
    crop_bytes = size.crop_mib * 2**20 * relative_patches
    if precision == "fp32":
        crop_bytes *= 2
    free_bytes = _device_memory() - size.state_gib * GIB
    return max(1, USABLE_MEMORY_SHARE * free_bytes / crop_bytes)


def _accumulation(per_device: int, most_crops: float) -> int:
    """Returns the fewest equal parts of a device's batch that have `most_crops` at most."""
    divisors = (parts for parts in range(1, per_device + 1) if per_device % parts == 0)
    return next(parts for parts in divisors if per_device / parts <= most_crops)


def _device_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return CPU_MEMORY
