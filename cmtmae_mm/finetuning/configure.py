"""The config of one fine-tuning run."""

import math
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.finetuning.choices import Length
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.runtime.workers import loader_workers
from cmtmae_mm.tasks.base import DenseTask, Task
from cmtmae_mm.tasks.recipe import FLIP, Recipe
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import first_layers

LOAD = {"type": "mmpretrain.LoadAsDisplayed"}
STOCK_LOAD = {"type": "LoadImageFromFile"}  # mmseg's and mmdet's inferencers look for it by name
HEAD_LR, MUON_LR = 1e-3, 2e-3  # for new layers
TIMM_LR, BANDS_LR = 1e-4, 3e-4  # for a timm backbone, and for a first layer with new bands
LAYER_DECAY = 0.85
VALIDATIONS, TAUGHT_VALIDATIONS = 8, 4
LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


def place_in(folder: Path, config: Config) -> None:
    config.work_dir = str(folder / "training")
    for loader, split in zip(LOADERS, ("train", "val", "val"), strict=True):
        if config.get(loader):
            config[loader].dataset.ann_file = str(folder / f"labels/{split}.json")


def configure(
    request: FinetuneRequest, task: Task, spec: EncoderSpec, recipe: Recipe, length: Length
) -> Config:
    """Still without the work folder's paths."""
    load = LOAD | {"bands": spec.reading.bands, "range": spec.reading.range}
    recipe = recipe if spec.channels == 3 else _with_many_bands(recipe)
    interval = math.ceil(
        length.epochs / (TAUGHT_VALIDATIONS if request.unlabelled else VALIDATIONS)
    )
    classifies = not task.is_dense
    batch = length.batch // request.devices
    test_pipeline: list = [load, *recipe.val] if classifies else [STOCK_LOAD, load, *recipe.val]

    augmented = [step for step in recipe.train if request.flip or step != FLIP]

    def loader(pipeline: list[dict], training: bool) -> dict[str, Any]:
        dataset = {"type": "mmengine.dataset.BaseDataset", "test_mode": not training}
        dataset |= (
            {"metainfo": {"palette": task.palette(len(task.classes))}} if task.is_dense else {}
        )
        return {
            "batch_size": batch if training or classifies else 1,
            "num_workers": loader_workers(request.devices),
            "sampler": {"type": "DefaultSampler", "shuffle": training},
            **({"collate_fn": {"type": "default_collate"}} if classifies else {}),
            "dataset": dataset | {"pipeline": pipeline},
        }

    config = {
        "custom_imports": {"imports": ["cmtmae_mm"]},
        "default_scope": task.scope,
        "runner_type": "mmpretrain.FinetuneRunner",
        "model": recipe.model,
        "train_dataloader": loader([load, *augmented], True),
        "val_dataloader": loader([load, *recipe.val], False),
        "test_dataloader": loader(test_pipeline, False),
        "test_pipeline": test_pipeline,
        "val_evaluator": recipe.val_evaluator or recipe.evaluator,
        "test_evaluator": recipe.evaluator,
        "train_cfg": {"by_epoch": True, "max_epochs": length.epochs, "val_interval": interval},
        "val_cfg": {},
        "test_cfg": {},
        "optim_wrapper": _optim_wrapper(task, spec, recipe.model),
        "param_scheduler": {"type": "mmpretrain.WarmupCosineLR", "warmup": 0.1, "by_epoch": False},
        "default_hooks": {
            "checkpoint": {"type": "CheckpointHook", "interval": 1, "max_keep_ckpts": 2},
            "visualization": recipe.visualization_hook,
        },
        "custom_hooks": [{"type": "mmpretrain.FinetuneHook", **recipe.curve}],
        "visualizer": {"type": recipe.visualizer, "vis_backends": [{"type": "LocalVisBackend"}]},
        "find_unused_parameters": not classifies,  # a batch may have no objects
        "env_cfg": {"dist_cfg": {"backend": "nccl"}, "tf32": True},
        "randomness": {"seed": request.seed},
    }
    return Config(config)


def _optim_wrapper(task: Task, spec: EncoderSpec, model: dict[str, Any]) -> dict[str, Any]:
    """AdamW with layer decay. Muon takes a dense task's new layers, which then learn far sooner."""
    lr = TIMM_LR if spec.is_timm else task.lr
    optimizer = {"type": "AdamW", "lr": lr, "weight_decay": 0.05, "fused": True}
    heads = [name for name in model if name.endswith("head")]
    custom_keys: dict[str, dict]
    if isinstance(task, DenseTask):
        optimizer |= {"type": "mmpretrain.MuonAdamW", "ns_steps": 3}
        new_parts = [*heads, "neck", *([] if spec.is_timm else ["backbone.pyramid"])]
        custom_keys = {f".{name}.": {"lr_mult": MUON_LR / lr, "muon": True} for name in new_parts}
        custom_keys[".backbone."] = {"muon": False}
        for name in task.output_layers:
            if _has_part(model, name.rpartition(".")[0]):
                custom_keys[f".{name}."] = {"lr_mult": HEAD_LR / lr}
    else:
        custom_keys = {f".{name}.": {"lr_mult": HEAD_LR / lr} for name in heads}
    if spec.channels != 3 and not model["backbone"].get("frozen"):
        decay = 1 if spec.is_timm else LAYER_DECAY ** (spec.depth + 1)
        for name in first_layers(spec):
            custom_keys[f".{name}"] = {"lr_mult": BANDS_LR / lr / decay}
    return {
        "type": "mmpretrain.GuardedOptimWrapper",
        "precision": "auto",
        "constructor": "mmpretrain.LayerDecayConstructor",
        "optimizer": optimizer,
        "paramwise_cfg": {"layer_decay": LAYER_DECAY, "custom_keys": custom_keys},
        "clip_grad": {"max_norm": 5.0},
    }


def _has_part(config: dict[str, Any], path: str) -> bool:
    first, _, rest = path.partition(".")
    return first in config and (not rest or _has_part(config[first], rest))


def _with_many_bands(recipe: Recipe) -> Recipe:
    def widened(steps: list[dict]) -> list[dict]:
        return [
            {"type": "mmpretrain.ResizeBands", "resize": step}
            if "Resize" in type_name(step)
            else step
            for step in steps
        ]

    stock = {"type": "ClsDataPreprocessor", **recipe.model["data_preprocessor"]}
    statistics = {key: stock.pop(key) for key in ("mean", "std")}
    inputs = {"type": "mmpretrain.BandsPreprocessor", "stock": stock, **statistics}
    model = recipe.model | {"data_preprocessor": inputs}
    return recipe._replace(model=model, train=widened(recipe.train), val=widened(recipe.val))
