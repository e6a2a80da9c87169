"""Chooses the input size, the frozen blocks, the batch and the length of fine-tuning."""

import math
import statistics
from typing import NamedTuple

import torch

from cmtmae_mm.auto.finetuning.labelled import Labelled
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import EncoderSpec


class Budget(NamedTuple):
    patches: int
    frozen: float  # the share of the blocks
    batch: int  # on each device
    steps: int  # more than this gain little
    work: float = math.inf  # in the backbone's multiply-adds
    head_width: int = 256


ON_CPU = {
    "classify": Budget(64, 1 / 4, 16, 1000, 45e12),
    "segment": Budget(350, 5 / 6, 2, 400, 12e12, 64),
    "detect": Budget(350, 5 / 6, 2, 1500, 20e12, 64),
}
ON_GPU = {
    "classify": Budget(256, 0, 32, 3000),
    "segment": Budget(1024, 0, 4, 4000),
    "detect": Budget(2048, 0, 2, 10_000),
}
FEWEST_GPU_EPOCHS, MOST_EPOCHS = 10, 100
FEWEST_PATCHES = 2  # along a side, which the pyramid halves


class Choices(NamedTuple):
    spec: EncoderSpec  # on the chosen grid
    frozen_blocks: int
    head_width: int
    batch: int  # over all devices
    epochs: int


def choose(
    task: str,
    start: EncoderSpec,
    labels: Labelled,
    image_size: list[int] | None,
    batch_size: int | None,
    epochs: int | None,
    devices: int,
) -> Choices:
    gpu = torch.cuda.is_available()
    budget, photos = (ON_GPU if gpu else ON_CPU)[task], len(labels.train)
    grid = chosen_grid(image_size, start.patch_size) if image_size else _grid(budget, labels, start)
    if min(grid) < FEWEST_PATCHES:
        raise UserError(f"--image-size must be {FEWEST_PATCHES * start.patch_size} or more.")
    frozen = round(budget.frozen * start.depth)
    batch = batch_size or devices * max(1, min(budget.batch, photos // devices))
    if batch > max(photos, devices):
        raise UserError(f"--batch-size is {batch}, but there are {photos:,} training photos.")
    block = math.prod(grid) * start.width * (4 * start.width + 2 * start.mlp_width)
    work = block * (photos * (3 * start.depth - 2 * frozen) + len(labels.val) * start.depth)
    enough = max(math.ceil(budget.steps / math.ceil(photos / batch)), FEWEST_GPU_EPOCHS * gpu)
    epochs = epochs or max(1, round(min(enough, MOST_EPOCHS, budget.work / work)))
    return Choices(start.on_grid(grid), frozen, budget.head_width, batch, epochs)


def _grid(budget: Budget, labels: Labelled, start: EncoderSpec) -> Grid:
    """In the shape of the median photo, which is enlarged at most twice."""
    width, height = (
        statistics.median(s[side] for s in labels.train) for side in ("width", "height")
    )
    patches = max(16, min(budget.patches, 4 * width * height / start.patch_size**2))
    rows = round(
        min(max(math.sqrt(patches * height / width), FEWEST_PATCHES), patches / FEWEST_PATCHES)
    )
    return rows, max(FEWEST_PATCHES, round(patches / rows))
