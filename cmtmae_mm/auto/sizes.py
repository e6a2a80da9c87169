"""The model sizes and recipes of `cmtmae pretrain`, and their shipped configs."""

from typing import NamedTuple

from mmengine.config import Config

from cmtmae_mm.engine.config import CONFIGS, load_config


class Size(NamedTuple):
    config: str
    width: int
    megabytes: (
        int  # of bf16 activations for each masked crop at the default size; a generous estimate
    )
    state_gib: int  # weights, gradients, optimiser, momentum encoder and teacher
    largest_batch: int
    crops_seen: int  # the default length of a run, in masked crops


SIZES = {
    "mini": Size("mini", 192, 4, 0, 64, 96_000),
    "small": Size("s", 384, 40, 1, 1024, 20_000_000),
    "base": Size("b", 768, 70, 3, 4096, 100_000_000),
    "large": Size("l", 1024, 110, 9, 4096, 100_000_000),
}
RECIPES = ("paper", "fast", "adapt")
DEFAULT_RECIPE = "fast"  # unless the start is public; see docs/study.md


def shipped_config(size: Size, stage: int, recipe: str) -> Config:
    config = load_config(CONFIGS / f"cmtmae_vit-{size.config}_stage{stage}.py")
    if recipe == "fast":
        config.merge_from_dict(
            {"model": Config.fromfile(CONFIGS / "_base_/fast.py").fast[size.config]}
        )
    if recipe == "adapt":
        config.merge_from_dict(Config.fromfile(CONFIGS / "_base_/adapt.py").adapt)
    return config


def masks_per_image(config: Config) -> int:
    return config.model.masker.get("masks_per_image", 1)
