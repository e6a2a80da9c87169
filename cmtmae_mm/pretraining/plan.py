"""From a request to the configs of both stages."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.config import Config

from cmtmae_mm.data.ranges import with_reading
from cmtmae_mm.data.sources.listing import Listing, list_images
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.data.sources.samples import sample_photos
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.class_folders import has_class_folders
from cmtmae_mm.models.architecture import grid_of
from cmtmae_mm.models.preprocessor import default_statistics
from cmtmae_mm.models.teachers.names import teacher_config
from cmtmae_mm.pretraining.choices import TIMES_SEEN_PER_CROP, Choices, choose
from cmtmae_mm.pretraining.recipes import (
    MIN_WARMUP_STEPS,
    SIZES,
    WARMUP,
    is_tuned,
    shipped_config,
    teacher_scale,
)
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.runtime.devices import GIB, device_name, host_memory
from cmtmae_mm.runtime.workers import loader_workers
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import widened_spec

STEPS_A_MEASUREMENT = 200  # which costs about ten of mini's
SMALL_FOLDER = 50_000


class Plan(NamedTuple):
    stages: list[Config]
    summary: str
    recipe: str
    listing: Listing | None  # the sample photos have none


def plan(request: PretrainRequest, work_dir: Path) -> Plan:
    request.check()
    start = read_encoder(request.init).spec.as_standard(channels=None) if request.init else None
    given, listing = _list(request, start)
    reading = (
        replace(given, bands=listing.files.reading.bands) if listing and given.bands else given
    )
    start = start and widened_spec(start, reading.channels)
    choices = choose(request, start, len(listing.files if listing else sample_photos()), work_dir)
    stages = [_configure(stage, request, choices, start, reading) for stage in (1, 2)]
    stages[0].default_hooks.progress.later_steps = choices.steps[1]
    summary = _summarise(request, choices, stages)
    if reading.channels != 3:
        seen = ", ".join(map(str, reading.bands[:3]))
        summary += (
            f"\nBands     {reading.channels}; an RGB teacher sees {seen} as red, green and blue"
        )
    return Plan(stages, summary, choices.recipe, listing)


def _list(
    request: PretrainRequest, start: EncoderSpec | None
) -> tuple[ImageOptions, Listing | None]:
    """The options that the configs give, and the images as read with them."""
    given = _reading(request, start)
    if not request.images:
        return given, None
    listing = list_images(request.images, request.exclude, given)
    if given.range and not request.reading.range:  # it is the start's, which may not suit them
        suited = with_reading(listing.files, listing.files.reading, ImageOptions()).reading
        if suited.range != given.range:
            given = replace(given, range=None)
            listing = list_images(request.images, request.exclude, given)
    return given, listing


def _reading(request: PretrainRequest, start: EncoderSpec | None) -> ImageOptions:
    """The start's bands and range hold unless others are given. A type's range is a default."""
    known = start.reading if start else ImageOptions()
    kept = ImageOptions(known.bands, known.range if isinstance(known.range, tuple) else None)
    return kept.overridden(request.reading)


def _configure(
    stage: int,
    request: PretrainRequest,
    choices: Choices,
    start: EncoderSpec | None,
    reading: ImageOptions,
) -> Config:
    size, steps = SIZES[choices.model], choices.steps[stage - 1]
    config = shipped_config(size, stage, choices.recipe)
    # Short runs need a larger share to get past the optimiser's first noisy steps.
    noisy_steps = 10 if is_tuned(size, choices.recipe) else 50
    warmup = max(config.param_scheduler.warmup, min(0.2, noisy_steps / steps))
    config.merge_from_dict(
        {
            "randomness.seed": request.seed,
            "data_root": request.images,
            "train_dataloader.batch_size": choices.batch // request.devices // choices.accumulation,
            "optim_wrapper.precision": request.precision or "auto",
            "train_dataloader.dataset.data_root": request.images,
            "train_dataloader.dataset.crops_per_image": choices.crops_per_image,
            "optim_wrapper.accumulative_counts": choices.accumulation,
            "param_scheduler.warmup": round(warmup, 4),
            "train_cfg.max_epochs": choices.epochs[stage - 1],
            "train_cfg.log_interval": max(1, min(20, steps // 20)),
            "default_hooks.monitor.val_root": request.val,
            "default_hooks.monitor.times": max(1, min(10, steps // STEPS_A_MEASUREMENT)),
        }
    )
    options = {
        "exclude": request.exclude,
        "bands": _reading(request, start).bands,
        "range": reading.range,
    }
    config.train_dataloader.dataset.update({k: v for k, v in options.items() if v})
    if request.exclude:
        config.default_hooks.monitor.exclude = request.exclude
    model = config.model
    model.backbone.update(choices.backbone)
    if store := config.train_cfg.get("store"):
        store.gib = request.store_gib or min(store.gib, round(host_memory() / 2 / GIB, 1))
        if choices.model == "mini":  # whose teacher costs many steps
            store.times_seen = max(
                store.times_seen, min(TIMES_SEEN_PER_CROP, int(sum(choices.epochs) / 2))
            )
    if request.teacher and request.teacher != model.target_generator.get("name"):
        model.target_generator = teacher_config(request.teacher)
    if start and choices.recipe == "adapt":
        _adapt(config, request, choices, start)
    if reading.channels != 3:
        mean, std = default_statistics(reading.channels)
        model.backbone.in_channels, model.rgb_first = reading.channels, True
        model.data_preprocessor.update(mean=mean, std=std)
    if start:
        model.data_preprocessor.update(mean=start.mean, std=start.std)
    if start and stage == 1:
        model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": request.init}
    if stage == 2:
        model.momentum_encoder.momentum = momentum_for(steps)
    return config


def momentum_for(steps: int) -> float:
    """The average's horizon is an eighth of a stage of this length."""
    return round(min(0.999, max(0.9, 1 - 8 / steps)), 4)


def _adapt(config: Config, request: PretrainRequest, choices: Choices, start: EncoderSpec) -> None:
    model = config.model
    if not request.teacher:
        model.target_generator = {"type": "ViTTeacher", "name": request.init}
    grid = grid_of(model.backbone.img_size, model.backbone.patch_size)
    model.target_generator.scale = teacher_scale(grid, None if request.teacher else start)
    config.param_scheduler.warmup = WARMUP
    # AdamW's first steps move every weight by the whole learning rate.
    config.optim_wrapper.optimizer.lr *= min(
        1, max(1, WARMUP * choices.steps[0]) / MIN_WARMUP_STEPS
    )
    if choices.images < choices.found:
        config.train_dataloader.dataset.max_images = choices.images
    if not torch.cuda.is_available():  # measuring would take as long as training
        config.default_hooks.monitor.update(images=32, knn_images=256)
        config.default_hooks.checkpoint.minutes = 2


def _summarise(request: PretrainRequest, choices: Choices, stages: list[Config]) -> str:
    height, width = choices.backbone["img_size"]
    momentum = stages[1].model.momentum_encoder.momentum
    warmups = " and ".join(f"{config.param_scheduler.warmup:.0%}" for config in stages)
    lines = {
        "Model": f"{request.init or choices.model} at {height}x{width} px, {choices.recipe} recipe",
        "Device": f"{request.devices} x {device_name()}, {choices.precision}, "
        f"{loader_workers(request.devices)} loader workers each",
        "Batch": f"{choices.batch} images a step, accumulation {choices.accumulation}",
        "Length": f"{sum(choices.epochs):g} epochs of {choices.images:,} images, "
        f"as stages of {choices.steps[0]:,} and {choices.steps[1]:,} steps",
        "Schedule": f"warm-up {warmups} of the stages, momentum {momentum}",
    }
    if choices.crops_per_image:
        lines["Crops"] = (
            f"{choices.crops_per_image} fixed for each image, so the teacher's outputs are reused"
        )
    if store := stages[0].train_cfg.get("store"):
        crops = sum(math.ceil(steps / store.times_seen) for steps in choices.steps) * choices.batch
        lines["Crops"] = f"{crops:,} in all, each seen up to {store.times_seen} times"
        if crops < 2 * choices.images:
            lines["Crops"] += "; some images are not seen"
    if choices.images < choices.found:
        lines["Images"] = f"evenly spaced among the {choices.found:,}; with --epochs, all are used"
    if request.val and not has_class_folders(gather_photos(request.val, request.exclude)):
        lines["Held out"] = (
            "--val gives no k-NN, since its images are not in two or more class folders"
        )
    if request.images and not request.init and choices.found < SMALL_FOLDER:
        lines["Hint"] = "a folder this small usually does better with --init facebook/dinov2-small"
    return "\n".join(f"{label:<9} {line}" for label, line in lines.items())
