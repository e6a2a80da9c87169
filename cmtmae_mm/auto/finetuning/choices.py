"""Chooses the input size, the frozen blocks, the batch and the length of fine-tuning."""

import math
import statistics

import torch

from cmtmae_mm.auto.finetuning.labelled import Labelled
from cmtmae_mm.auto.request import FinetuneRequest
from cmtmae_mm.downstream.tasks import TASKS
from cmtmae_mm.downstream.tasks.recipe import Budget, Choices
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import EncoderSpec

FEWEST_GPU_EPOCHS, MOST_EPOCHS = 10, 100
FEWEST_PATCHES = 2  # along a side, which the pyramid halves


def choose(request: FinetuneRequest, start: EncoderSpec, labels: Labelled) -> Choices:
    task, image_size, devices = TASKS[request.task], request.image_size, request.devices
    gpu = torch.cuda.is_available()
    budget, photos = task.on_gpu if gpu else task.on_cpu, len(labels.train)
    grid = chosen_grid(image_size, start.patch_size) if image_size else _grid(budget, labels, start)
    if min(grid) < FEWEST_PATCHES:
        raise UserError(f"--image-size must be {FEWEST_PATCHES * start.patch_size} or more.")
    frozen = round(budget.frozen * start.depth)
    batch = request.batch_size or devices * max(1, min(budget.batch, photos // devices))
    if batch > max(photos, devices):
        raise UserError(f"--batch-size is {batch}, but there are {photos:,} training photos.")
    block = math.prod(grid) * start.width * (4 * start.width + 2 * start.mlp_width)
    work = block * (photos * (3 * start.depth - 2 * frozen) + len(labels.val) * start.depth)
    enough = max(math.ceil(budget.steps / math.ceil(photos / batch)), FEWEST_GPU_EPOCHS * gpu)
    epochs = request.epochs or max(1, round(min(enough, MOST_EPOCHS, budget.work / work)))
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
