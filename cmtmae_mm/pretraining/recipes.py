"""The model sizes and recipes of `cmtmae pretrain`, and their shipped configs."""

import math
from typing import NamedTuple

import torch
from mmengine.config import Config

from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import EncoderSpec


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


BATCH = 32
MOST_EPOCHS = 100
WARMUP, MIN_WARMUP_STEPS = 0.1, 10  # a share of a stage; the fewest steps to the full learning rate
CPU_SIDE = 8  # patches
# For DINOv2-small on a CPU, whose work for one image is REFERENCE_WORK.
CROPS_SEEN, MOST_IMAGES = 10_000, 2_000
REFERENCE_WORK = 12 * 384**2 * CPU_SIDE**2
GPU_CROPS_SEEN = 40_000
USUAL_SIDE = 16  # the most patches that any teacher is known to have seen


def default_grid(start: EncoderSpec) -> Grid:
    rows, columns = start.grid
    if torch.cuda.is_available() or max(rows, columns) <= CPU_SIDE:
        return rows, columns
    share = min(1 / 2, CPU_SIDE / max(rows, columns))
    return max(1, round(share * rows)), max(1, round(share * columns))


def crops_seen(student: EncoderSpec) -> float:
    return GPU_CROPS_SEEN if torch.cuda.is_available() else CROPS_SEEN * _speed(student)


def most_images(student: EncoderSpec) -> int:
    """The teacher's pass over each image would otherwise take most of a CPU's time."""
    if torch.cuda.is_available():
        return GPU_CROPS_SEEN
    return max(BATCH, round(MOST_IMAGES * _speed(student)))


def teacher_scale(grid: Grid, teacher: EncoderSpec | None) -> int:
    """Twice the student's resolution, unless that is more than the teacher was trained on."""
    known = teacher.position_grid if teacher else (USUAL_SIDE, USUAL_SIDE)
    return 2 if 4 * math.prod(grid) <= math.prod(known) else 1


def _speed(student: EncoderSpec) -> float:
    return min(1, REFERENCE_WORK / (student.depth * student.width**2 * math.prod(student.grid)))
