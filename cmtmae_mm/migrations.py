"""Brings what earlier releases stored to today's format. No other code knows of versions.

docs/formats.md describes the versions. Where a begun run must go on as it began, a migration
turns its version into a setting that today's code obeys.
"""

import json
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
FAST_BATCH = 512  # of today's ViT-B `fast` configs. Version 1 had 128, with four masks an image
ALWAYS_WRITTEN_BY_LIBRARIES = {"num_features", "transformers_version", "initializer_range"}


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
    dataset = (config.get("train_dataloader") or {}).get("dataset") or {}
    if "views" in dataset and str(dataset.get("type")).endswith("ImageCrops"):
        dataset["crops_per_image"] = dataset.pop("views")


def keep_saved_recipe(config: Config, saved: Config) -> bool:
    """Gives a run that began under a `fast` config of version 1 that recipe, without a store.

    Returns whether it is such a run.
    """
    has_store = (config.get("train_cfg") or {}).get("store")
    was_fast = (saved.model.get("head") or {}).get("visible_weight")
    if not has_store or not was_fast or "store" in saved.train_cfg:
        return False
    del config.train_cfg.store
    config.train_cfg.max_epochs = saved.train_cfg.max_epochs
    config.optim_wrapper.optimizer = saved.optim_wrapper.optimizer
    config.auto_scale_lr = saved.auto_scale_lr
    config.model.masker = saved.model.masker
    if config.train_dataloader.batch_size == FAST_BATCH:
        config.train_dataloader.batch_size = saved.train_dataloader.batch_size
    return True


# The work folders of `finetune`.


def upgraded_finetune_record(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of `finetune.json` in today's form.

    Up to version 3, some labels were read and split in another way, so such a run may have to
    keep its own copy of them.
    """
    return {"keeps_saved_labels": "trained_before" not in record, "trained_before": ""} | record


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
    """A study of version 3 or older keeps its uncentred targets, so its arms stay comparable."""
    renamed = {"--crops" if key == "--views" else key: value for key, value in settings.items()}
    return {"targets": "released"} | renamed
