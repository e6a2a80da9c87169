"""Chooses the model, batch and length for the hardware and the amount of data."""

import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.utils import to_2tuple

from cmtmae_mm.data.sampler import StepSampler
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.pretraining import recipes
from cmtmae_mm.pretraining.recipes import (
    DEFAULT_RECIPE,
    SHORT_STAGE,
    SIZES,
    TUNED_CROPS_SEEN,
    is_tuned,
    shipped_config,
)
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.runtime.devices import GIB, auto_precision
from cmtmae_mm.weights.spec import EncoderSpec

CPU_MEMORY = 4 * GIB
STORE_BYTES = 20 * GIB
TIMES_SEEN_PER_CROP = 16  # more crops gained nothing in a trial on 1,000 photos


class Choices(NamedTuple):
    recipe: str
    found: int  # images in the folder
    images: int  # those that are trained on
    model: str
    backbone: dict[str, Any]
    batch: int  # images in a step, over all devices
    accumulation: int
    epochs: tuple[float, ...]  # of each stage
    steps: tuple[int, ...]
    crops_per_image: int | None
    precision: str


def choose(
    request: PretrainRequest, start: EncoderSpec | None, found: int, work_dir: Path
) -> Choices:
    images = found
    recipe = request.recipe or ("adapt" if start and start.variant.family else DEFAULT_RECIPE)
    if request.store_gib and recipe != "fast":
        raise UserError(f"--store-gib is the fast recipe's, and this run takes {recipe}.")
    name = request.model or _choose_model(images, start.width if start else None)
    size = SIZES[name]
    if start and request.model and start.width != size.width:
        raise UserError(f"{request.init} is not a {name} model. Leave out --model.")
    config = shipped_config(size, 1, recipe)
    usual = {key: config.model.backbone[key] for key in ("img_size", "patch_size")}
    backbone = start.backbone_options() if start else dict(usual)
    backbone["img_size"] = tuple(request.image_size or to_2tuple(backbone["img_size"]))
    grid = chosen_grid(backbone["img_size"], backbone["patch_size"])

    batch = _choose_batch(images, size.largest_batch, request.devices)
    seen: float = TUNED_CROPS_SEEN if is_tuned(size, recipe) else size.crops_seen
    most_epochs = 800
    if start and recipe == "adapt":
        start = start.on_grid(grid := grid if request.image_size else recipes.default_grid(start))
        backbone, batch = start.backbone_options(), recipes.BATCH * request.devices
        seen, most_epochs = recipes.crops_seen(start), recipes.MOST_EPOCHS
        images = images if request.epochs else min(images, recipes.most_images(start))
    batch, patches = request.batch_size or batch, math.prod(grid)
    scale = patches / (usual["img_size"] // usual["patch_size"]) ** 2
    precision = request.precision or auto_precision()
    scale *= 2 if precision == "fp32" else 1
    fitting = 0.7 * (_memory() - size.state_gib * GIB) / (size.megabytes * 2**20 * scale)
    accumulation = _choose_accumulation(batch // request.devices, max(1, fitting))
    epoch_images = batch * StepSampler(images, batch, 1, 0).steps_per_epoch
    epochs = request.epochs or max(1, min(most_epochs, round(seen / epoch_images)))
    second = SHORT_STAGE if is_tuned(size, recipe) else 1 / 2
    lengths = epochs * (1 - second), epochs * second
    steps = tuple(StepSampler(images, batch, length, 0).steps for length in lengths)
    room = min(STORE_BYTES, shutil.disk_usage(work_dir).free // 2)
    crops = _choose_crops(images, sum(steps) * batch, patches, room) if recipe == "adapt" else None
    sizes = backbone, batch, accumulation, lengths, steps
    return Choices(recipe, found, images, name, *sizes, crops, precision)


def _memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return CPU_MEMORY


def _choose_model(images: int, initial_width: int | None) -> str:
    if initial_width:
        return min(SIZES, key=lambda name: abs(SIZES[name].width - initial_width))
    if not torch.cuda.is_available():
        return "mini"
    return "base" if images >= 100_000 and _memory() >= 20 * GIB else "small"


def _choose_batch(images: int, largest: int, devices: int) -> int:
    """A power of two on each device that leaves about 200 steps in an epoch, from 64 in all."""
    total = min(largest, max(64, images // 200))
    return devices * 2 ** int(math.log2(max(1, total // devices)))


def _choose_accumulation(per_device: int, fitting: float) -> int:
    return next(
        n for n in range(1, per_device + 1) if per_device % n == 0 and per_device / n <= fitting
    )


def _choose_crops(images: int, seen: int, patches: int, room: int) -> int | None:
    """Fixed crops for each image, if each is seen several times and their outputs fit on disk."""
    crops = max(1, seen // images // TIMES_SEEN_PER_CROP)
    crop_bytes = (1 + patches) * 768 * 2  # the widest default teacher, in fp16
    return crops if seen >= 2 * images and images * crops * crop_bytes <= room else None
