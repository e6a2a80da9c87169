"""The config of one fine-tuning run."""

import math
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmtmae_mm.finetuning.choices import RunLength
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.runtime.workers import loader_workers
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.config_parts import (
    FLIP,
    HEAD_LR,
    LOADER_SPLITS,
    ConfigParts,
    ModelChoices,
    heads_of,
)
from cmtmae_mm.tasks.many_bands import with_many_bands
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import first_layers

TIMM_LR = 1e-4  # of a timm backbone
BANDS_LR = 3e-4  # of a first layer with new bands
LAYER_DECAY = 0.85
VALIDATIONS, VALIDATIONS_WITH_TEACHER = 8, 4  # in a run
SHORT_EPOCH = 20  # steps; saving after each such epoch would take much of the time


def configure(
    request: FinetuneRequest,
    task: Task,
    choices: ModelChoices,
    parts: ConfigParts,
    length: RunLength,
    photos: int,
) -> Config:
    """Completes a task's parts for an epoch of so many `photos`. `place_in` adds the paths."""
    spec = choices.spec
    if spec.channels != 3:
        parts = with_many_bands(parts)
    start = {"type": "Pretrained", "checkpoint": request.encoder}
    model = parts.model | {"backbone": parts.model["backbone"] | {"init_cfg": start}}

    reading = spec.reading
    load = {"type": "mmpretrain.LoadAsDisplayed", "bands": reading.bands, "range": reading.range}
    train_steps = [step for step in parts.train_steps if request.flip or step != FLIP]
    test_pipeline = [load, *parts.val_steps]

    validations = VALIDATIONS_WITH_TEACHER if request.unlabelled else VALIDATIONS
    val_interval = math.ceil(length.epochs / validations)
    save_interval = val_interval if photos < SHORT_EPOCH * length.batch else 1
    hooks = {
        "checkpoint": {"type": "CheckpointHook", "interval": save_interval, "max_keep_ckpts": 2}
    }
    if parts.visualization_hook:
        hooks["visualization"] = parts.visualization_hook

    config = {
        "custom_imports": {"imports": ["cmtmae_mm"]},
        "default_scope": task.scope,
        "runner_type": "mmpretrain.FinetuneRunner",
        "model": model,
        "train_dataloader": _loader(request, length, [load, *train_steps], is_training=True),
        "val_dataloader": _loader(request, length, test_pipeline, is_training=False),
        "test_dataloader": _loader(request, length, test_pipeline, is_training=False),
        "test_pipeline": test_pipeline,
        "val_evaluator": parts.val_evaluator or parts.evaluator,
        "test_evaluator": parts.evaluator,
        "train_cfg": {"by_epoch": True, "max_epochs": length.epochs, "val_interval": val_interval},
        "val_cfg": {},
        "test_cfg": {},
        "optim_wrapper": _optim_wrapper(task, spec, model),
        "param_scheduler": {"type": "mmpretrain.WarmupCosineLR", "warmup": 0.1, "by_epoch": False},
        "default_hooks": hooks,
        "custom_hooks": [{"type": "mmpretrain.FinetuneHook", **(parts.curve or {})}],
        "visualizer": {"type": parts.visualizer, "vis_backends": [{"type": "LocalVisBackend"}]},
        "find_unused_parameters": False,
        "env_cfg": {"dist_cfg": {"backend": "nccl"}, "tf32": True},
        "randomness": {"seed": request.seed},
    }
    task.adjust_config(config, choices)
    return Config(config)


def _loader(
    request: FinetuneRequest, length: RunLength, pipeline: list[dict], is_training: bool
) -> dict[str, Any]:
    return {
        "batch_size": length.batch // request.devices,
        "num_workers": loader_workers(request.devices),
        "sampler": {"type": "DefaultSampler", "shuffle": is_training},
        "collate_fn": {"type": "default_collate"},
        "dataset": {
            "type": "mmengine.dataset.BaseDataset",
            "test_mode": not is_training,
            "pipeline": pipeline,
        },
    }


def _optim_wrapper(task: Task, spec: EncoderSpec, model: dict[str, Any]) -> dict[str, Any]:
    """Returns AdamW with layer decay, and higher rates for the layers that are new."""
    lr = TIMM_LR if spec.is_timm else task.lr
    custom_keys = {f".{head}.": {"lr_mult": HEAD_LR / lr} for head in heads_of(model)}
    if spec.channels != 3 and not model["backbone"].get("frozen"):
        decay = 1 if spec.is_timm else LAYER_DECAY ** (spec.depth + 1)
        for name in first_layers(spec):
            custom_keys[f".{name}"] = {"lr_mult": BANDS_LR / lr / decay}
    return {
        "type": "mmpretrain.GuardedOptimWrapper",
        "precision": "auto",
        "constructor": "mmpretrain.LayerDecayConstructor",
        "optimizer": {"type": "AdamW", "lr": lr, "weight_decay": 0.05, "fused": True},
        "paramwise_cfg": {"layer_decay": LAYER_DECAY, "custom_keys": custom_keys},
        "clip_grad": {"max_norm": 5.0},
    }


def place_in(folder: Path, config: Config) -> None:
    """Gives a config the paths of its run's folder."""
    config.work_dir = str(folder / "training")
    for loader, split in LOADER_SPLITS.items():
        if config.get(loader):
            config[loader].dataset.ann_file = str(folder / f"labels/{split}.json")
