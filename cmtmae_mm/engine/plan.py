"""Chooses the settings of both stages for the hardware and the amount of data."""

import math
import shutil
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from cmtmae_mm.weights.encoder_file import EncoderSpec, read_encoder


class Size(NamedTuple):
    config: str
    width: int
    megabytes: int  # of bf16 activations per masked view at the default size; a generous estimate
    state_gib: int  # weights, gradients, optimiser, momentum encoder and teacher
    largest_batch: int
    views_shown: int  # the default length of a run, in masked views


SIZES = {
    "mini": Size("mini", 192, 4, 0, 64, 96_000),
    "small": Size("s", 384, 40, 1, 1024, 20_000_000),
    "base": Size("b", 768, 70, 3, 4096, 100_000_000),
    "large": Size("l", 1024, 110, 9, 4096, 100_000_000),
}
RECIPES = ("paper", "fast")
GIB = 2**30
CPU_MEMORY = 4 * GIB
STORE_BYTES = 20 * GIB
SHOWINGS_PER_VIEW = 8
STEPS_WORTH_COMPILING = 2000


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


class Choices(NamedTuple):
    images: int
    model: str
    backbone: dict[str, Any]
    batch: int  # images in a step, over all devices
    accumulation: int
    epochs: float  # of both stages
    steps: int  # of one stage
    views: int | None


class Plan(NamedTuple):
    stages: list[Config]
    summary: str


def plan(request: Request) -> Plan:
    _check(request)
    start = read_encoder(request.init).spec if request.init else None
    choices = _choose(request, start)
    stages = [_configure(stage, request, choices, start) for stage in (1, 2)]
    return Plan(stages, _summarise(request, choices, stages))


def _shipped(size: Size, stage: int, recipe: str) -> Config:
    config = load_config(CONFIGS / f"cmtmae_vit-{size.config}_stage{stage}.py")
    if recipe == "fast":
        config.merge_from_dict(
            {"model": Config.fromfile(CONFIGS / "_base_/fast.py").fast[size.config]}
        )
    return config


def _choose(request: Request, start: EncoderSpec | None) -> Choices:
    images = len(find_images(request.images) if request.images else sample_photos())
    name = request.model or _choose_model(images, start.width if start else None)
    size = SIZES[name]
    if start and request.model and start.width != size.width:
        raise UserError(f"{request.init} is not a {name} model. Leave out --model.")
    model = _shipped(size, 1, request.recipe).model
    usual = {"img_size": model.backbone.img_size, "patch_size": model.backbone.patch_size}
    backbone = start.backbone_options() if start else dict(usual)
    backbone["img_size"] = tuple(request.image_size or to_2tuple(backbone["img_size"]))
    patches = math.prod(grid_of(backbone["img_size"], backbone["patch_size"]))

    masks = model.masker.get("masks_per_image", 1)
    batch = request.batch_size or _choose_batch(
        images, size.largest_batch // masks, request.devices
    )
    scale = patches / (usual["img_size"] // usual["patch_size"]) ** 2 * (1 if has_bf16() else 2)
    fitting = 0.7 * (_memory() - size.state_gib * GIB) / (masks * size.megabytes * 2**20 * scale)
    accumulation = _choose_accumulation(batch // request.devices, max(1, fitting))
    epoch_images = batch * StepSampler(images, batch, 1, 0).steps_per_epoch
    epochs = request.epochs or max(1, min(800, round(size.views_shown / masks / epoch_images)))
    steps = StepSampler(images, batch, epochs / 2, 0).steps
    views = _choose_views(images, 2 * steps * batch, patches) if request.recipe == "fast" else None
    return Choices(images, name, backbone, batch, accumulation, epochs, steps, views)


def _configure(stage: int, request: Request, choices: Choices, start: EncoderSpec | None) -> Config:
    config, steps = _shipped(SIZES[choices.model], stage, request.recipe), choices.steps
    # Short runs need a larger share to get past AdamW's first noisy steps.
    warmup = max(config.param_scheduler.warmup, min(0.2, 50 / steps))
    config.merge_from_dict(
        {
            "randomness.seed": request.seed,
            "data_root": request.images,
            "train_dataloader.batch_size": choices.batch // request.devices // choices.accumulation,
            "train_dataloader.num_workers": loader_workers(request.devices),
            "train_dataloader.dataset.data_root": request.images,
            "train_dataloader.dataset.views": choices.views,
            "optim_wrapper.accumulative_counts": choices.accumulation,
            "param_scheduler.warmup": round(warmup, 4),
            "train_cfg.max_epochs": choices.epochs / 2,
            "train_cfg.log_interval": max(1, min(20, steps // 20)),
            "default_hooks.monitor.val_root": request.val,
            "default_hooks.monitor.times": max(1, min(10, steps // 100)),
            "model.compile_blocks": has_bf16()
            and steps >= STEPS_WORTH_COMPILING
            and bool(shutil.which("cc")),
        }
    )
    model = config.model
    model.backbone.update(choices.backbone)
    # The rate goes with the masked views in a step.
    config.auto_scale_lr.base_batch_size //= model.masker.get("masks_per_image", 1)
    if request.teacher:
        model.target_generator = teacher_config(request.teacher)
    if start:
        model.data_preprocessor.update(mean=start.mean, std=start.std)
    if start and stage == 1:
        model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": request.init}
    if stage == 2:  # it remembers an eighth of the stage
        model.momentum_encoder.momentum = round(min(0.999, max(0.9, 1 - 8 / steps)), 4)
    return config


def _summarise(request: Request, choices: Choices, stages: list[Config]) -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    height, width = choices.backbone["img_size"]
    momentum = stages[1].model.momentum_encoder.momentum
    warmups = " and ".join(f"{config.param_scheduler.warmup:.0%}" for config in stages)
    lines = {
        "Model": f"{choices.model} at {height}x{width} px, {request.recipe} recipe",
        "Device": f"{request.devices} x {device}, {'bf16' if has_bf16() else 'fp32'}, "
        f"{stages[0].train_dataloader.num_workers} loader workers each",
        "Batch": f"{choices.batch} images a step, accumulation {choices.accumulation}",
        "Length": f"{choices.epochs:g} epochs of {choices.images:,} images, "
        f"as two stages of {choices.steps:,} steps",
        "Schedule": f"warm-up {warmups} of the stages, momentum {momentum}",
    }
    if choices.views:
        lines["Crops"] = (
            f"{choices.views} fixed for each image, so the teacher's outputs are reused"
        )
    return "\n".join(f"{label:<9} {line}" for label, line in lines.items())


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


def _choose_accumulation(per_device: int, fitting: float) -> int:
    return next(
        n for n in range(1, per_device + 1) if per_device % n == 0 and per_device / n <= fitting
    )


def _choose_views(images: int, shown: int, patches: int) -> int | None:
    """Fixed crops for each image, if each is shown several times and their outputs fit on disk."""
    views = max(1, shown // images // SHOWINGS_PER_VIEW)
    view_bytes = (1 + patches) * 768 * 2  # the widest default teacher, in fp16
    return views if shown >= 2 * images and images * views * view_bytes <= STORE_BYTES else None
