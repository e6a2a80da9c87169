"""From a request to the configs of both stages."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.config import Config

from cmtmae_mm.auto.choices import Choices, choose
from cmtmae_mm.auto.request import Request
from cmtmae_mm.auto.sizes import SIZES, masks_per_image, shipped_config
from cmtmae_mm.models.teachers.names import teacher_config
from cmtmae_mm.runtime.devices import has_bf16, loader_workers
from cmtmae_mm.weights.encoder_file import EncoderSpec, read_encoder

STEPS_WORTH_COMPILING = 2000


class Plan(NamedTuple):
    stages: list[Config]
    summary: str


def plan(request: Request, work_dir: Path) -> Plan:
    request.check()
    start = read_encoder(request.init).spec if request.init else None
    choices = choose(request, start, work_dir)
    stages = [_configure(stage, request, choices, start) for stage in (1, 2)]
    return Plan(stages, _summarise(request, choices, stages))


def _configure(stage: int, request: Request, choices: Choices, start: EncoderSpec | None) -> Config:
    config, steps = shipped_config(SIZES[choices.model], stage, request.recipe), choices.steps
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
    config.auto_scale_lr.base_batch_size //= masks_per_image(config)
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
