"""From a request and its labels to a config."""

import math
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmtmae_mm.auto.finetuning.choices import choose
from cmtmae_mm.auto.finetuning.labelled import Labelled
from cmtmae_mm.auto.request import FinetuneRequest
from cmtmae_mm.data.ranges import reading_for
from cmtmae_mm.downstream.tasks import TASKS
from cmtmae_mm.downstream.tasks.recipe import FLIP, Choices, Recipe
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.devices import device_name
from cmtmae_mm.runtime.workers import loader_workers
from cmtmae_mm.weights.spec import EncoderSpec, ImageLoadOptions

LOAD = {"type": "mmpretrain.LoadAsDisplayed"}
STOCK_LOAD = {"type": "LoadImageFromFile"}  # mmseg's and mmdet's inferencers look for it by name
HEAD_LR = 1e-3  # for new layers
LAYER_DECAY, VALIDATIONS, FEW_STEPS = 0.85, 8, 20
LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


def plan(request: FinetuneRequest, start: EncoderSpec, labels: Labelled) -> tuple[Config, str]:
    """The config, still without the work folder's paths, and a summary of it."""
    task = TASKS[request.task](labels.classes)
    choices = choose(request, start.as_standard(), labels)
    _check_shapes(labels, choices)
    recipe = task.recipe(choices, labels.train)
    recipe.model["backbone"]["init_cfg"] = {"type": "Pretrained", "checkpoint": request.encoder}
    photos = [Path(sample["img_path"]) for sample in labels.train]
    reading, note = reading_for(photos, start.reading, request.reading)
    summary = _summarise(request, choices, recipe, labels) + (note and f"\n{'Values':<9} {note}")
    config = _configure(request, choices, recipe, reading)
    if len(labels.train) < FEW_STEPS * choices.batch:  # saving would take much of the time
        config.default_hooks.checkpoint.interval = config.train_cfg.val_interval
    if not labels.val:
        config.val_dataloader = config.val_evaluator = config.val_cfg = None
    palette = task.palette(len(labels.classes))
    for loader in filter(config.get, LOADERS) if task.is_dense else ():
        config[loader].dataset.metainfo = {"palette": palette}  # mmdet needs tuples, so not in JSON
    return config, summary


def place_in(folder: Path, config: Config) -> None:
    config.work_dir = str(folder / "training")
    for loader, split in zip(LOADERS, ("train", "val", "val"), strict=True):
        if config.get(loader):
            config[loader].dataset.ann_file = str(folder / f"labels/{split}.json")


def _check_shapes(labels: Labelled, choices: Choices) -> None:
    """A detector's input keeps each photo's shape, and must keep a row of it."""
    for sample in (each for each in (*labels.train, *labels.val) if "instances" in each):
        short, long = sorted((sample["width"], sample["height"]))
        if short * max(choices.spec.image_size) < long:
            raise UserError(
                f"{sample['img_path']} is too thin to train on. Cut it up, or --exclude it."
            )


def _configure(
    request: FinetuneRequest, choices: Choices, recipe: Recipe, reading: ImageLoadOptions
) -> Config:
    load = LOAD | {"bands": reading.bands, "range": reading.range}
    task = TASKS[request.task]
    classifies, interval = not task.is_dense, math.ceil(choices.epochs / VALIDATIONS)
    batch = choices.batch // request.devices
    test_pipeline: list = [load, *recipe.val] if classifies else [STOCK_LOAD, load, *recipe.val]

    augmented = [step for step in recipe.train if request.flip or step != FLIP]

    def loader(pipeline: list[dict], training: bool) -> dict[str, Any]:
        dataset = {"type": "mmengine.dataset.BaseDataset", "test_mode": not training}
        return {
            "batch_size": batch if training or classifies else 1,
            "num_workers": loader_workers(request.devices),
            "sampler": {"type": "DefaultSampler", "shuffle": training},
            **({"collate_fn": {"type": "default_collate"}} if classifies else {}),
            "dataset": dataset | {"pipeline": pipeline},
        }

    new_parts = [f".{name}." for name in recipe.model if name.endswith("head")]
    new_parts += [] if classifies else [".neck."]
    faster = {part: {"lr_mult": HEAD_LR / task.lr} for part in new_parts}
    config = {
        "custom_imports": {"imports": ["cmtmae_mm"]},
        "default_scope": task.scope,
        "runner_type": "mmpretrain.FinetuneRunner",
        "model": recipe.model,
        "train_dataloader": loader([load, *augmented], True),
        "val_dataloader": loader([load, *recipe.val], False),
        "test_dataloader": loader(test_pipeline, False),
        "test_pipeline": test_pipeline,
        "val_evaluator": recipe.evaluator,
        "test_evaluator": recipe.evaluator,
        "train_cfg": {"by_epoch": True, "max_epochs": choices.epochs, "val_interval": interval},
        "val_cfg": {},
        "test_cfg": {},
        "optim_wrapper": {
            # bf16 cannot hold a box's pixel coordinates, so mmdet and mmseg run in TF32.
            "type": "mmpretrain.GuardedOptimWrapper" if classifies else "OptimWrapper",
            "constructor": "mmpretrain.LayerDecayConstructor",
            "optimizer": {"type": "AdamW", "lr": task.lr, "weight_decay": 0.05, "fused": True},
            "paramwise_cfg": {"layer_decay": LAYER_DECAY, "custom_keys": faster},
            "clip_grad": {"max_norm": 5.0},
        },
        "param_scheduler": {"type": "mmpretrain.WarmupCosineLR", "warmup": 0.1, "by_epoch": False},
        "default_hooks": {
            "checkpoint": {"type": "CheckpointHook", "interval": 1, "max_keep_ckpts": 2},
            "visualization": recipe.visualization_hook,
        },
        "custom_hooks": [{"type": "mmpretrain.FinetuneHook", **recipe.best}],
        "visualizer": {"type": recipe.visualizer, "vis_backends": [{"type": "LocalVisBackend"}]},
        "find_unused_parameters": not classifies,  # a batch may have no objects
        "env_cfg": {"dist_cfg": {"backend": "nccl"}, "tf32": True},
        "randomness": {"seed": request.seed},
    }
    return Config(config)


def _summarise(request: FinetuneRequest, choices: Choices, recipe: Recipe, labels: Labelled) -> str:
    (height, width), depth = choices.spec.image_size, choices.spec.depth
    scored = f"{len(labels.val):,} {labels.val_origin}" if labels.val else "too few to hold any out"
    lines = [
        ("Model", f"{request.encoder} at {height}x{width} px, with {recipe.name}"),
        ("Trained", f"the head and the last {depth - choices.frozen_blocks} of {depth} blocks"),
        ("Classes", f"{len(labels.classes):,}: {some(labels.classes, 8)}"),
        ("Photos", f"{len(labels.train):,} to train on, {scored}"),
        ("Length", f"{choices.epochs} epochs, {choices.batch} photos a step"),
        ("Device", f"{request.devices} x {device_name()}"),
        *(("Labels", note) for note in labels.notes),
    ]
    return "\n".join(f"{label:<9} {line}" for label, line in lines)
