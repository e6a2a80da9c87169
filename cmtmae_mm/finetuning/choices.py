"""Chooses the input size, the tiles, the frozen blocks, the batch and the length of fine-tuning."""

import math
import statistics
from typing import NamedTuple

import torch

from cmtmae_mm.errors import UserError
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.models.architecture import MOST_PATCHES, chosen_grid
from cmtmae_mm.models.pyramid import PIXELS_A_PATCH, grid_for
from cmtmae_mm.models.timm_backbone import choose_size, try_out
from cmtmae_mm.tasks.base import DenseTask, Task
from cmtmae_mm.tasks.recipe import Budget, Choices
from cmtmae_mm.tasks.tiles import OFF, Size, checked_tile
from cmtmae_mm.weights.spec import EncoderSpec

FEWEST_GPU_EPOCHS, MOST_EPOCHS = 10, 100
FEWEST_PATCHES = 2  # along a side, which the pyramid halves
# An object's pixels in the input: below the first it needs tiles, which give it the second.
TOO_SMALL, LARGE_ENOUGH = 10, 20


class Length(NamedTuple):
    batch: int  # over all devices
    epochs: int


class Scale(NamedTuple):
    tile: Size | None
    note: str = ""


def budget_of(task: Task) -> Budget:
    return task.on_gpu if torch.cuda.is_available() else task.on_cpu


def choose(
    request: FinetuneRequest, start: EncoderSpec, samples: list[Sample], budget: Budget
) -> Choices:
    tile = checked_tile(request.tile, request.task != "classify")
    shape = tile if isinstance(tile, tuple) else _median_size(samples)
    has_own_patches = request.task == "classify" and not start.is_timm
    unit = start.patch_size if has_own_patches else PIXELS_A_PATCH
    size = request.image_size or [unit * side for side in _grid(budget.patches, shape, unit)]
    if min(size) < FEWEST_PATCHES * unit or math.prod(size) > MOST_PATCHES * unit**2:
        raise UserError(
            f"--image-size must be {FEWEST_PATCHES * unit} or more, with {MOST_PATCHES:,} "
            "patches at most."
        )
    if start.is_timm:
        spec = choose_size(start, request.task, (size[0], size[1]), bool(request.image_size))
        return Choices(spec, spec.image_size, 0, budget.head_width, try_out(spec).maps)
    frozen = (
        round(budget.frozen * start.depth) if start.channels == 3 else 0
    )  # new bands must be learnt
    height, width = size
    grid = chosen_grid(size, unit) if has_own_patches else grid_for(size)
    return Choices(start.on_grid(grid), (height, width), frozen, budget.head_width)


def choose_scale(request: FinetuneRequest, task: Task, size: Size, samples: list[Sample]) -> Scale:
    """Tiles, where the whole photo would leave the small objects too few pixels."""
    given = checked_tile(request.tile, task.is_dense)
    if not isinstance(task, DenseTask):
        return Scale(None)
    if isinstance(given, tuple):
        return Scale(given, f"{given[0]}x{given[1]} px, as --tile says")
    photo, (small, large) = _median_size(samples), task.object_sizes(samples)
    whole = math.sqrt(math.prod(size) / math.prod(photo))
    if small * whole >= TOO_SMALL or whole >= 2 / 3:
        return Scale(None)
    fact = f"small objects of {small:.0f} px would shrink to {small * whole:.1f} in the whole photo"
    scale = min(1, LARGE_ENOUGH / small, min(size) / (1.5 * large or 1))
    if given == OFF or scale < 1.5 * whole:
        why = "--tile off" if given == OFF else "the large objects would not fit in them"
        return Scale(None, f"none ({why}), though {fact}")
    tile = round(size[0] / scale), round(size[1] / scale)
    return Scale(tile, f"{tile[0]}x{tile[1]} px, since {fact}. --tile decides otherwise")


def choose_length(
    request: FinetuneRequest, choices: Choices, budget: Budget, photos: int, scored: int
) -> Length:
    devices, gpu = request.devices, torch.cuda.is_available()
    batch = request.batch_size or devices * max(1, min(budget.batch, photos // devices))
    if batch > max(photos, devices):
        raise UserError(f"--batch-size is {batch}, but there are {photos:,} training photos.")
    passes = 3 - 2 * choices.frozen_blocks / (choices.spec.depth or 1)
    work = forward_work(choices.spec) * (photos * passes + min(scored, photos))
    enough = max(math.ceil(budget.steps / math.ceil(photos / batch)), FEWEST_GPU_EPOCHS * gpu)
    return Length(
        batch, request.epochs or max(1, round(min(enough, MOST_EPOCHS, budget.work / work)))
    )


def forward_work(spec: EncoderSpec) -> float:
    """In multiply-adds for one image, without attention's."""
    if spec.is_timm:
        return try_out(spec).work
    return math.prod(spec.grid) * spec.depth * spec.width * (4 * spec.width + 2 * spec.mlp_width)


def photo_sizes(samples: list[Sample]) -> dict[str, Size]:
    """The height and width of the median photo and of the largest one."""
    height, width = _median_size(samples)
    largest = max(((sample["height"], sample["width"]) for sample in samples), key=math.prod)
    return {"median": (round(height), round(width)), "largest": largest}


def _median_size(samples: list[Sample]) -> tuple[float, float]:
    height, width = (statistics.median(s[side] for s in samples) for side in ("height", "width"))
    return height, width


def _grid(patches: float, shape: tuple[float, ...], unit: int) -> tuple[int, int]:
    """In the shape of a photo or tile, which is enlarged at most twice."""
    height, width = shape
    patches = max(16, min(patches, 4 * width * height / unit**2))
    rows = round(
        min(max(math.sqrt(patches * height / width), FEWEST_PATCHES), patches / FEWEST_PATCHES)
    )
    return rows, max(FEWEST_PATCHES, round(patches / rows))
