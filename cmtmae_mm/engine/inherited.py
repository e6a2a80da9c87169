"""Completes a config in which stock parts took the place of ours.

mmengine merges a new `type` into the inherited dict, so keys that only our part takes stay behind.
"""

from typing import Any

import torch
from mmengine.config import Config

from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.engine.data_root import PRETRAINING_ROOT
from cmtmae_mm.errors import UserError

# For each of our parts, the values that the shipped configs give its own keys.
SHIPPED: dict[str, dict[str, list]] = {
    "ImageCrops": {
        "area": [(0.2, 1.0), [0.2, 1.0]],
        "flip": [True],
        "crops_per_image": [None],
    },
    "StepCheckpointHook": {"minutes": [10, 2], "keep": [2]},
    "GuardedOptimWrapper": {"precision": ["auto"], "defer_check": [True]},
}


def drop_leftovers(section: Any, name: str, ours: str, stock: tuple[str, ...] = ()) -> None:
    """If `section` has one of the `stock` types, or by default any but `ours`."""
    kind = type_name(section)
    if not isinstance(section, dict) or kind == ours or (stock and kind not in stock):
        return
    for key, shipped in SHIPPED[ours].items():
        if key in section and section.pop(key) not in shipped:
            raise UserError(
                f"{name}.{key} is a setting of {ours}, which {kind} ignores. Remove it."
            )


def complete_wrapper(config: Config) -> None:
    wrapper = config.get("optim_wrapper")
    stock = ("OptimWrapper", "AmpOptimWrapper")
    drop_leftovers(wrapper, "optim_wrapper", "GuardedOptimWrapper", stock)


def check_amp(wrapper: Any) -> None:
    if type_name(wrapper) == "AmpOptimWrapper" and not torch.cuda.is_available():
        raise UserError(
            "mmengine's AmpOptimWrapper, which --amp chooses, needs a GPU. Leave it out; on a CPU, "
            "GuardedOptimWrapper with precision='bf16' gives mixed precision."
        )


def complete_pretraining(config: Config) -> None:
    _check_loop(config.get("train_cfg") or {})
    hooks = config.get("default_hooks") or {}
    name = "default_hooks.checkpoint"
    drop_leftovers(hooks.get("checkpoint"), name, "StepCheckpointHook", ("CheckpointHook",))
    dataset = (config.get("train_dataloader") or {}).get("dataset") or {}
    drop_leftovers(dataset, "train_dataloader.dataset", "ImageCrops")
    wraps = dataset.keys() & {"dataset", "datasets"}
    if wraps and dataset.get("data_root") in (None, PRETRAINING_ROOT, config.get("data_root")):
        dataset.pop("data_root", None)  # a wrapper's data sets have their own
    _take_top_level_preprocessor(config)


def supply_size(dataset: Any, size: tuple[int, int]) -> None:
    for section in sections(dataset):
        if type_name(section) == "ImageCrops":
            section.setdefault("size", size)


def _check_loop(loop: dict) -> None:
    if loop.pop("by_epoch", True) is False or "max_iters" in loop:
        raise UserError(
            "PretrainLoop counts epochs. Give train_cfg.max_epochs, which may be a fraction."
        )
    if (kind := type_name(loop)) in ("", "EpochBasedTrainLoop"):
        loop["type"] = "mmpretrain.PretrainLoop"  # its subclass
    elif kind in ("IterBasedTrainLoop", "QuickResumeLoop"):
        raise UserError(f"PretrainRunner cannot run {kind}. Set train_cfg.type='PretrainLoop'.")


def _take_top_level_preprocessor(config: Config) -> None:
    """mmengine ignores the top-level one if the model has any."""
    if not (outer := config.get("data_preprocessor")):
        return
    if config.model.get("data_preprocessor") not in (None, outer, {"type": "BatchPreprocessor"}):
        raise UserError("data_preprocessor and model.data_preprocessor differ. Remove one.")
    config.model.data_preprocessor = outer
