"""The model sizes and recipes of `cmtmae pretrain`, and their shipped configs."""

from typing import NamedTuple

from mmengine.config import Config

from cmtmae_mm.engine.config import CONFIGS, load_config


class Size(NamedTuple):
    config: str
    width: int
    megabytes: int  # of bf16 activations for each masked crop at the default size
    state_gib: int  # weights, gradients, optimiser, momentum encoder and teacher
    largest_batch: int
    crops_seen: int  # the default length of a run, in masked crops


SIZES = {
    "mini": Size("mini", 192, 4, 0, 64, 96_000),
    "small": Size("s", 384, 16, 1, 1024, 20_000_000),
    "base": Size("b", 768, 45, 3, 4096, 100_000_000),
    "large": Size("l", 1024, 73, 9, 4096, 100_000_000),
}
RECIPES = ("paper", "fast", "adapt")
DEFAULT_RECIPE = "fast"  # unless the start is public; see docs/performance.md
TUNED_CROPS_SEEN = 64_000
SHORT_STAGE, SHORT_STAGE_LR = 1 / 8, 1 / 4  # a tuned stage 2's share of the steps, and of the rate


def is_tuned(size: Size, recipe: str) -> bool:
    """Only `mini` has been trained often enough for that."""
    return recipe == "fast" and size.config == "mini"


def shipped_config(size: Size, stage: int, recipe: str) -> Config:
    config = load_config(CONFIGS / f"cmtmae_vit-{size.config}_stage{stage}.py")
    config.recipe = recipe
    if recipe == "fast":
        fast = Config.fromfile(CONFIGS / "_base_/fast.py")
        config.merge_from_dict(fast.fast_mini if size.config == "mini" else fast.fast_recipe)
    if is_tuned(size, recipe):
        config.merge_from_dict(fast.tuned_mini)
        config.optim_wrapper.optimizer.lr *= 1 if stage == 1 else SHORT_STAGE_LR
    if recipe == "adapt":
        config.merge_from_dict(Config.fromfile(CONFIGS / "_base_/adapt.py").adapt)
    return config
