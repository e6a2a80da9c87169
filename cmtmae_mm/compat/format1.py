"""What differs in the files of format version 1, and how they are brought up to date.

Stays for good, since released files must open. Version 2 needs nothing: it only lacks keys that
have defaults. A run of version 1 also keeps its own crops, which `ImageFiles.format1` chooses.
"""

from typing import Any

from mmengine.config import Config
from PIL import Image

LISTING = "listed as in format version 1"  # stands in for the saved list of images that it lacks
_SETTINGS = {
    "the teacher's fingerprint": "teacher_fingerprint",
    "the list of images": "image_list",
    "the images per step": "images_per_step",
    "the seed": "seed",
    "the images per iteration": "images_per_iteration",
    "the accumulation": "accumulation",
}
_FAST_BATCH = 512  # ViT-B's, which was 128 with four masks an image


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """Every file had its type's range and a centre crop."""
    encoder = {"reading": {"range": "type", "fit": "crop"}, **record["encoder"]}
    return record | {"encoder": encoder, "settings": upgraded_settings(record.get("settings", {}))}


def upgraded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {_SETTINGS.get(key, key): value for key, value in settings.items()}


def upgrade_stage2(config: Config) -> None:
    """The key now lies in the model, and one at the top would win over it."""
    config.pop("stage1_from", None)


def keep_fast_recipe(config: Config, saved: Config) -> bool:
    """The fast configs had no rolling store. Gives a run that began under one its own recipe."""
    if "store" in saved.train_cfg or not (saved.model.get("head") or {}).get("visible_weight"):
        return False
    del config.train_cfg.store
    config.train_cfg.max_epochs = saved.train_cfg.max_epochs
    config.optim_wrapper.optimizer = saved.optim_wrapper.optimizer
    config.auto_scale_lr, config.model.masker = saved.auto_scale_lr, saved.model.masker
    if config.train_dataloader.batch_size == _FAST_BATCH:
        config.train_dataloader.batch_size = saved.train_dataloader.batch_size
    return True


def is_shown_sheet(image: Image.Image) -> bool:
    """`show` left no mark in its pictures, but 5 to 9 columns of 166 px under a white heading."""
    fits = image.format == "PNG" and not image.info and image.width in range(824, 1494, 166)
    top = image.crop((0, 0, image.width, 2)).getcolors(1) if fits else None
    return top == [(2 * image.width, (255, 255, 255))]


def is_export(config: dict[str, Any]) -> bool:
    """It names no family, and lacks what timm and transformers always write in a config."""
    is_ours = "model_args" in config or config.get("model_type") == "vit"
    return is_ours and not config.keys() & {
        "num_features",
        "transformers_version",
        "initializer_range",
    }
