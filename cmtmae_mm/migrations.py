"""Brings what earlier releases stored to today's format. No other code knows of versions.

docs/formats.md describes the versions. Where a begun run must go on as it began, a migration
turns its version into a setting that today's code obeys.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmtmae_mm.errors import UserError

FORMAT_VERSION = 4

# Runs record the defaults that they began with since version 4. These have changed since version 3.
DEFAULTS_OF_VERSION_3 = {
    "CMTMAE": {"centre_teacher": False, "scale_teacher": False, "suit_mini": False}
}
SETTINGS_OF_VERSION_1 = {
    "the teacher's fingerprint": "teacher_fingerprint",
    "the list of images": "image_list",
    "the images per step": "images_per_step",
    "the seed": "seed",
    "the images per iteration": "images_per_iteration",
    "the accumulation": "accumulation",
    "dataset.views": "dataset.crops_per_image",
}
ALWAYS_WRITTEN_BY_LIBRARIES = {"num_features", "transformers_version", "initializer_range"}

FAST_BATCH = 512  # of today's ViT-B `fast` configs. Version 1 had 128, with four masks an image
MUON_KEYS = "optim_wrapper.paramwise_cfg.custom_keys"
# The values that mini's shipped `fast` configs took on when they became what `pretrain` runs.
MINI_TUNING: dict[str, Any] = {
    "model.target_generator.scale": 0.75,
    "model.head.terms": [{"type": "PooledTerm", "contrast": 0.5}],
    "model.masker.predicted": 1 / 6,
    "model.neck.decoder_depth": 1,
    "train_dataloader.batch_size": 64,
    "train_dataloader.dataset.area": (0.8, 1.0),
    "train_cfg.store.times_seen": 12,
    "train_cfg.store.mirror": True,
    "train_cfg.store.shift": 0.5,
    "default_hooks.whiten": {"type": "WhitenHook", "residual_scale": 0.1},
    MUON_KEYS: {"patch_embed.projection.weight": {"muon": True}},
    "param_scheduler.type": "WarmupLinearLR",
}
MINI_TUNING_BY_STAGE: dict[int, dict[str, Any]] = {
    1: {
        "train_cfg.max_epochs": 8.75,
        "optim_wrapper.optimizer.lr": 6e-3,
        "param_scheduler.warmup": 0.05,
    },
    2: {"train_cfg.max_epochs": 1.25, "optim_wrapper.optimizer.lr": 1.5e-3},
}


# Checkpoints, encoder files and model files.


def upgraded_record(stored: dict[str, Any], source: object) -> dict[str, Any]:
    """Returns a file's record in today's form, without its version."""
    record = dict(stored)
    version = record.pop("format_version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade cmtmae_mm."
        )
    record["settings"] = upgraded_settings(record.get("settings", {}))
    if version == 1:
        record["encoder"] = {"reading": {"range": "type", "fit": "crop"}, **record["encoder"]}
        record["has_simple_crops"] = True
    if version <= 3 and record.get("model"):
        record["model"] = DEFAULTS_OF_VERSION_3["CMTMAE"] | record["model"]
        record["defaults"] = dict(DEFAULTS_OF_VERSION_3)
    return record


def upgraded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that a resumed run must share, under today's names."""
    return {SETTINGS_OF_VERSION_1.get(key, key): value for key, value in settings.items()}


def is_export_without_family(config: dict[str, Any]) -> bool:
    """Whether this `config.json` is of an export of version 1, which had no public start."""
    has_our_layout = "model_args" in config or config.get("model_type") == "vit"
    return has_our_layout and not config.keys() & ALWAYS_WRITTEN_BY_LIBRARIES


# Saved configs.


def upgrade_config(config: Config) -> None:
    """Gives the keys of a saved config today's names."""
    dataset = _value_at(config, "train_dataloader.dataset") or {}
    if "views" in dataset and str(dataset.get("type")).endswith("ImageCrops"):
        dataset["crops_per_image"] = dataset.pop("views")


def keep_saved_recipe(config: Config, saved: Config) -> bool:
    """Gives today's `fast` config the recipe of a run that began under an earlier one.

    Returns whether it is such a run.

    Args:
        saved: The config that the run saved. For a stage 2 that has not begun, it is stage 1's.
    """
    store = _value_at(config, "train_cfg.store")
    was_fast = _value_at(saved, "model.head.visible_weight")
    if not store or not was_fast:
        return False
    is_tuned = _value_at(config, MUON_KEYS) == MINI_TUNING[MUON_KEYS] and "shift" in store
    was_tuned = _value_at(saved, MUON_KEYS) is not None
    began_untuned = is_tuned and not was_tuned
    began_without_store = "store" not in saved.train_cfg
    if began_untuned:
        _undo_mini_tuning(config, saved)
    if began_without_store:
        _keep_recipe_of_version_1(config, saved)
    return began_untuned or began_without_store


def _undo_mini_tuning(config: Config, saved: Config) -> None:
    """A value that is not the shipped one is the user's. It stays, and resuming compares it."""
    tuning = MINI_TUNING | MINI_TUNING_BY_STAGE[config.model.get("stage", 1)]
    for key, tuned_value in tuning.items():
        if _value_at(config, key) != tuned_value:
            continue
        section_key, _, name = key.rpartition(".")
        section = _value_at(config, section_key)
        saved_value = _value_at(saved, key)
        if saved_value is None:
            del section[name]
        else:
            section[name] = saved_value


def _keep_recipe_of_version_1(config: Config, saved: Config) -> None:
    del config.train_cfg.store
    config.train_cfg.max_epochs = saved.train_cfg.max_epochs
    config.optim_wrapper.optimizer = saved.optim_wrapper.optimizer
    config.auto_scale_lr = saved.auto_scale_lr
    config.model.masker = saved.model.masker
    if config.train_dataloader.batch_size == FAST_BATCH:
        config.train_dataloader.batch_size = saved.train_dataloader.batch_size


def _value_at(config: Config, key: str) -> Any:
    """Returns the value under a dotted key, or None if it is absent."""
    value: Any = config
    for name in key.split("."):
        value = (value or {}).get(name)
    return value


# The work folders of `finetune`.


def upgraded_finetune_record(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of `finetune.json` in today's form.

    Up to version 3, some labels were read and split in another way, so such a run may have to
    keep its own copy of them.
    """
    is_before_version_4 = "trained_before" not in record
    return {"keeps_saved_labels": is_before_version_4, "trained_before": ""} | record


def labels_beside(model_file: Path) -> dict[str, Any] | None:
    """Returns the training labels of a model of version 2 or 3, which records no photos itself."""
    folder = model_file.parent
    if model_file.name != "model.safetensors" or not (folder / "config.py").is_file():
        return None
    for name in ("labels/train.json", "taught/labels/train.json"):
        if (folder / name).is_file():
            return json.loads((folder / name).read_bytes())
    return None


def has_replaced_neck(model: dict[str, Any]) -> bool:
    """Whether this config is of a segmenter or detector of version 2 or 3."""
    is_dense = "decode_head" in model or "roi_head" in model
    return is_dense and "norm_cfg" not in (model.get("neck") or {})


def keep_replaced_network(config: Config, earlier: Config) -> None:
    """Gives a new run the network, inputs and optimiser of an earlier one with a replaced neck."""
    if not has_replaced_neck(earlier.model):
        return
    for key in ("model", "optim_wrapper", "test_pipeline"):
        config[key] = earlier[key]
    for loader in ("train_dataloader", "val_dataloader", "test_dataloader"):
        if config.get(loader):
            config[loader].dataset.pipeline = earlier[loader].dataset.pipeline


# The work folders of `tools/study.py`.


def upgraded_study_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of `settings.json` in today's form.

    A study of version 3 or older keeps its uncentred targets, so that its arms stay comparable.
    """
    upgraded = {"targets": "released"} | settings
    if "--views" in upgraded:
        upgraded["--crops"] = upgraded.pop("--views")
    return upgraded


def rename_study_arms(work_dir: Path, arms: Iterable[str]) -> None:
    """Gives the folders of the `visible-loss*` arms, which were stored as `fast*`, those names."""
    for arm in arms:
        earlier_folder = work_dir / arm.replace("visible-loss", "fast")
        if earlier_folder.is_dir() and not (work_dir / arm).exists():
            earlier_folder.rename(work_dir / arm)
