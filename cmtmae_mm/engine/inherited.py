"""Completes a config in which stock parts took the place of ours.

mmengine merges a new `type` into the inherited dict, so keys that only our part takes stay behind.
"""

from typing import Any

from mmengine.config import Config

from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.engine.data_root import PRETRAINING_ROOT, is_dataset_wrapper, training_set
from cmtmae_mm.errors import UserError

# For each of our parts, the keys that only it takes, with the values that the shipped configs give.
SHIPPED_VALUES: dict[str, dict[str, list]] = {
    "ImageCrops": {
        "area": [(0.2, 1.0), [0.2, 1.0]],
        "flip": [True],
        "crops_per_image": [None],
    },
    "StepCheckpointHook": {"minutes": [10, 2], "keep": [2]},
    "GuardedOptimWrapper": {"precision": ["auto"], "defer_check": [True]},
}


def complete_wrapper(config: Config) -> None:
    wrapper = config.get("optim_wrapper")
    if type_name(wrapper) in ("OptimWrapper", "AmpOptimWrapper"):
        _drop_leftovers(wrapper, "optim_wrapper", ours="GuardedOptimWrapper")


def complete_pretraining(config: Config) -> None:
    _complete_loop(config.get("train_cfg") or {})
    checkpoint_hook = (config.get("default_hooks") or {}).get("checkpoint")
    if type_name(checkpoint_hook) == "CheckpointHook":
        _drop_leftovers(checkpoint_hook, "default_hooks.checkpoint", ours="StepCheckpointHook")
    _complete_dataset(config)
    _take_top_level_preprocessor(config)


def supply_size(loader: Any, size: tuple[int, int]) -> None:
    """Gives each `ImageCrops` in a loader's config the model's input size, unless it has one."""
    for section in sections(loader):
        if type_name(section) == "ImageCrops":
            section.setdefault("size", size)


def _drop_leftovers(section: Any, section_key: str, ours: str) -> None:
    """Removes our part's keys from a stock part's config. A value that the user set is refused."""
    for key, shipped in SHIPPED_VALUES[ours].items():
        if key in section and section.pop(key) not in shipped:
            raise UserError(
                f"{section_key}.{key} is a setting of {ours}, which {type_name(section)} ignores. "
                "Remove it."
            )


def _complete_loop(loop: dict) -> None:
    if loop.pop("by_epoch", True) is False or "max_iters" in loop:
        raise UserError(
            "PretrainLoop counts epochs. Give train_cfg.max_epochs, which may be a fraction."
        )
    name = type_name(loop)
    if name in ("", "EpochBasedTrainLoop"):
        loop["type"] = "mmpretrain.PretrainLoop"  # its subclass
    elif name in ("IterBasedTrainLoop", "QuickResumeLoop"):
        raise UserError(f"PretrainRunner cannot run {name}. Set train_cfg.type='PretrainLoop'.")


def _complete_dataset(config: Config) -> None:
    dataset = training_set(config)
    if type_name(dataset) != "ImageCrops":
        _drop_leftovers(dataset, "train_dataloader.dataset", ours="ImageCrops")
    inherited_roots = (None, PRETRAINING_ROOT, config.get("data_root"))
    if is_dataset_wrapper(dataset) and dataset.get("data_root") in inherited_roots:
        dataset.pop("data_root", None)  # a wrapper's data sets have their own


def _take_top_level_preprocessor(config: Config) -> None:
    """Hands it to the model, since mmengine ignores it if the model has any."""
    top_level = config.get("data_preprocessor")
    if not top_level:
        return
    in_model = config.model.get("data_preprocessor")
    if in_model not in (None, top_level, {"type": "BatchPreprocessor"}):
        raise UserError("data_preprocessor and model.data_preprocessor differ. Remove one.")
    config.model.data_preprocessor = top_level
