"""Chooses the settings of both stages for the hardware and the amount of data."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from mmengine.config import Config
from mmengine.utils import to_2tuple

from cmtmae_mm.data.files import find_images
from cmtmae_mm.data.sampler import StepSampler
from cmtmae_mm.data.samples import sample_photos
from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.hardware import has_bf16, loader_workers
from cmtmae_mm.models.backbone import grid_of
from cmtmae_mm.models.teachers.names import teacher_config
from cmtmae_mm.weights.encoder_file import read_encoder


class Size(NamedTuple):
    config: str
    width: int
    megabytes: int  # of bf16 activations per masked view at the default size; a generous estimate
    largest_batch: int
    images_shown: int  # the default length of a run


SIZES = {
    "mini": Size("mini", 192, 4, 64, 96_000),
    "small": Size("s", 384, 40, 1024, 20_000_000),
    "base": Size("b", 768, 70, 4096, 100_000_000),
    "large": Size("l", 1024, 110, 4096, 100_000_000),
}
RECIPES = ("paper", "fast")
GIB = 2**30
CPU_MEMORY = 4 * GIB
STORE_BYTES = 20 * GIB
SHOWINGS_PER_VIEW = 8


@dataclass(frozen=True)
class Request:
    """The user's wishes; None leaves the choice to `plan`. Paths are absolute."""

    images: str | None
    model: str | None
    recipe: str
    teacher: str | None
    epochs: float | None
    batch_size: int | None
    image_size: list[int] | None
    val: str | None
    init: str | None
    devices: int
    seed: int


class Plan(NamedTuple):
    stages: list[Config]
    summary: str


def plan(request: Request) -> Plan:
    _check(request)
    images = len(find_images(request.images) if request.images else sample_photos())
    start = read_encoder(request.init).spec if request.init else None
    name = request.model or _choose_model(images, start.width if start else None)
    size = SIZES[name]
    stages = [load_config(CONFIGS / f"cmtmae_vit-{size.config}_stage{n}.py") for n in (1, 2)]
    default = stages[0].model.backbone
    default_patches = (default.img_size // default.patch_size) ** 2

    options: dict = {"randomness.seed": request.seed, "data_root": request.images}
    backbone = {"img_size": default.img_size, "patch_size": default.patch_size}
    if start:
        if request.model and start.width != size.width:
            raise UserError(f"{request.init} is not a {name} model. Leave out --model.")
        backbone = start.backbone_options()
        options["model.data_preprocessor"] = {"mean": start.mean, "std": start.std}
    image_size = backbone["img_size"] = tuple(request.image_size or to_2tuple(backbone["img_size"]))
    patches = math.prod(grid_of(image_size, backbone["patch_size"]))
    if request.recipe == "fast":
        options["model"] = Config.fromfile(CONFIGS / "_base_/fast.py").fast[size.config]
    masks = options.get("model", {}).get("masker", {}).get("masks_per_image", 1)

    batch = request.batch_size or _choose_batch(
        images, size.largest_batch // masks, request.devices
    )
    view_bytes = size.megabytes * 2**20 * patches / default_patches * (1 if has_bf16() else 2)
    accumulation = _choose_accumulation(batch // request.devices, masks * view_bytes)
    steps_per_epoch = StepSampler(images, batch, 1, 0).steps_per_epoch
    epochs = request.epochs or max(
        1, min(800, round(size.images_shown / (steps_per_epoch * batch)))
    )
    steps = StepSampler(images, batch, epochs / 2, 0).steps
    views = _choose_views(images, 2 * steps * batch, patches) if request.recipe == "fast" else None
    momentum = round(min(0.999, max(0.9, 1 - 8 / steps)), 4)  # an eighth of the stage's length
    workers = loader_workers(request.devices)
    options |= {
        "train_dataloader.batch_size": batch // request.devices // accumulation,
        "train_dataloader.num_workers": workers,
        "train_dataloader.dataset.data_root": request.images,
        "train_dataloader.dataset.views": views,
        "optim_wrapper.accumulative_counts": accumulation,
        "train_cfg.max_epochs": epochs / 2,
        "train_cfg.log_interval": max(1, min(20, steps // 20)),
        "default_hooks.monitor.val_root": request.val,
        "default_hooks.monitor.times": max(1, min(10, steps // 100)),
        "model.compile_blocks": has_bf16() and steps >= 2000,
    }
    for stage, config in enumerate(stages, 1):
        config.merge_from_dict({key: value for key, value in options.items() if key == "model"})
        config.merge_from_dict({key: value for key, value in options.items() if key != "model"})
        config.model.backbone.update(backbone)
        if request.teacher:
            config.model.target_generator = teacher_config(request.teacher)
        # Short runs need a larger share to get past AdamW's first noisy steps.
        config.param_scheduler.warmup = round(
            max(config.param_scheduler.warmup, min(0.2, 50 / steps)), 4
        )
        if stage == 1 and request.init:
            config.model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": request.init}
    stages[1].model.momentum_encoder.momentum = momentum

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    warmups = " and ".join(f"{config.param_scheduler.warmup:.0%}" for config in stages)
    lines = {
        "Model": f"{name} at {image_size[0]}x{image_size[1]} px, {request.recipe} recipe",
        "Device": f"{request.devices} x {device}, {'bf16' if has_bf16() else 'fp32'}, "
        f"{workers} loader workers each",
        "Batch": f"{batch} images a step, accumulation {accumulation}",
        "Length": f"{epochs:g} epochs of {images:,} images, {steps:,} steps in each stage",
        "Schedule": f"warm-up {warmups}, momentum {momentum}",
    }
    if views:
        lines["Crops"] = f"{views} fixed for each image, so the teacher's outputs are reused"
    return Plan(stages, "\n".join(f"{label:<9} {line}" for label, line in lines.items()))


def _check(request: Request) -> None:
    check_choice("--model", request.model or "mini", SIZES)
    check_choice("--recipe", request.recipe, RECIPES)
    for name in ("epochs", "batch_size", "devices"):
        if (value := getattr(request, name)) is not None and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} is {value}; it must be above zero.")
    if not 0 <= request.seed < 2**32:
        raise UserError(f"--seed is {request.seed}; it must lie between 0 and {2**32 - 1}.")
    if 0 < torch.cuda.device_count() < request.devices:
        raise UserError(
            f"--devices is {request.devices}, but there are {torch.cuda.device_count()} GPUs."
        )
    if request.batch_size and request.batch_size % request.devices:
        raise UserError("--batch-size counts all devices, so it must be a multiple of --devices.")
    if request.val:
        find_images(request.val)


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


def _choose_accumulation(per_device: int, image_bytes: float) -> int:
    fitting = max(1, 0.6 * _memory() / image_bytes)
    return next(
        n for n in range(1, per_device + 1) if per_device % n == 0 and per_device / n <= fitting
    )


def _choose_views(images: int, shown: int, patches: int) -> int | None:
    """Fixed crops for each image, if each is shown several times and their outputs fit on disk."""
    views = max(1, shown // images // SHOWINGS_PER_VIEW)
    view_bytes = (1 + patches) * 768 * 2  # the widest default teacher, in fp16
    return views if shown >= 2 * images and images * views * view_bytes <= STORE_BYTES else None
