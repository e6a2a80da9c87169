"""Chooses the input size, the tiles, the frozen blocks, the batch and the length of fine-tuning."""

import math
import statistics
from typing import NamedTuple

import torch

from cmtmae_mm.errors import UserError
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.image_options import NO_TILES
from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.models.architecture import MOST_PATCHES
from cmtmae_mm.models.timm_backbone import try_out, with_input_size
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.config_parts import FEWEST_PATCHES, Budget, ModelChoices
from cmtmae_mm.tasks.tiles import HeightWidth
from cmtmae_mm.weights.spec import EncoderSpec

TIMM_PATCH_SIDE = 16  # the pixels that count as a patch, in the input of a network without any
TIMM_SMALLEST_SIDE = 32  # its coarsest stride
SMALLEST_DEFAULT = 16  # in patches
FEWEST_GPU_EPOCHS = 10
MOST_DEFAULT_EPOCHS = 500  # a handful of labels still needs its steps
# An object's pixels in the input: below the first it needs tiles, which give it the second.
TOO_SMALL, LARGE_ENOUGH = 10, 20
LEAST_ZOOM = 1.5  # tiles are not worth their cost unless they enlarge the objects so much
OBJECT_MARGIN = 1.5  # a tile is at least so many times the size of the large objects


class Tiling(NamedTuple):
    tile: HeightWidth | None
    reason: str = ""


class RunLength(NamedTuple):
    batch: int  # over all devices
    epochs: int


def budget_of(task: Task) -> Budget:
    return task.on_gpu if torch.cuda.is_available() else task.on_cpu


def choose_model(
    request: FinetuneRequest, task: Task, start: EncoderSpec, samples: list[Sample], budget: Budget
) -> ModelChoices:
    size = _input_size(request, task, start, samples, budget)
    if start.is_timm:
        spec = with_input_size(start, task.name, size, bool(request.image_size))
        return ModelChoices(
            spec,
            spec.image_size,
            frozen_blocks=0,
            head_width=budget.head_width,
            maps=try_out(spec).maps,
        )
    has_new_bands = start.channels != 3  # which all blocks must learn
    return ModelChoices(
        start.on_grid(task.patch_grid(start, size)),
        size,
        frozen_blocks=0 if has_new_bands else round(budget.frozen_share * start.depth),
        head_width=budget.head_width,
    )


def _input_size(
    request: FinetuneRequest, task: Task, start: EncoderSpec, samples: list[Sample], budget: Budget
) -> HeightWidth:
    patch_side = TIMM_PATCH_SIDE if start.is_timm else task.patch_side(start)
    smallest = TIMM_SMALLEST_SIDE if start.is_timm else task.smallest_side(start)
    if request.image_size:
        height, width = request.image_size
    else:
        shape = request.reading.tile_size or _median_size(samples)
        rows, columns = _default_grid(budget.patches, shape, patch_side)
        height, width = patch_side * rows, patch_side * columns
    if min(height, width) < smallest or height * width > MOST_PATCHES * patch_side**2:
        raise UserError(
            f"--image-size must be {smallest} or more, with {MOST_PATCHES:,} patches at most."
        )
    return height, width


def _default_grid(patches: float, shape: tuple[float, float], patch_side: int) -> tuple[int, int]:
    """Arranges patches in the shape of a photo or tile, which is enlarged at most twice."""
    height, width = shape
    patches = max(SMALLEST_DEFAULT, min(patches, 4 * width * height / patch_side**2))
    ideal_rows = math.sqrt(patches * height / width)
    rows = round(min(max(ideal_rows, FEWEST_PATCHES), patches / FEWEST_PATCHES))
    return rows, max(FEWEST_PATCHES, round(patches / rows))


def choose_tiling(
    request: FinetuneRequest, task: Task, size: HeightWidth, samples: list[Sample]
) -> Tiling:
    """Chooses tiles where the whole photo would leave the small objects too few pixels."""
    if not task.tiler:
        return Tiling(None)
    if request.reading.tile_size:
        height, width = request.reading.tile_size
        return Tiling((height, width), f"{height}x{width} px, as --tile says")

    # A scale is the input's pixels for one of the photo's.
    small, large = task.tiler.object_sizes(samples)
    whole_scale = math.sqrt(math.prod(size) / math.prod(_median_size(samples)))
    shrunk = small * whole_scale
    if shrunk >= TOO_SMALL or whole_scale >= 1 / LEAST_ZOOM:
        return Tiling(None)
    fact = f"small objects of {small:.0f} px would shrink to {shrunk:.1f} in the whole photo"
    if request.reading.tile == NO_TILES:
        return Tiling(None, f"none (--tile off), though {fact}")
    tile_scale = min(1, LARGE_ENOUGH / small)
    if large:
        tile_scale = min(tile_scale, min(size) / (OBJECT_MARGIN * large))
    if tile_scale < LEAST_ZOOM * whole_scale:
        return Tiling(None, f"none (the large objects would not fit in them), though {fact}")
    height, width = round(size[0] / tile_scale), round(size[1] / tile_scale)
    return Tiling((height, width), f"{height}x{width} px, since {fact}. --tile decides otherwise")


def choose_length(
    request: FinetuneRequest, choices: ModelChoices, budget: Budget, photos: int, scored: int
) -> RunLength:
    """Takes the numbers of photos or tiles that an epoch trains on and scores."""
    devices = request.devices
    batch = request.batch_size or devices * max(1, min(budget.batch, photos // devices))
    if batch > max(photos, devices):
        raise UserError(f"--batch-size is {batch}, but there are {photos:,} training photos.")
    if request.epochs:
        return RunLength(batch, request.epochs)

    wanted = math.ceil(budget.steps / math.ceil(photos / batch))
    if torch.cuda.is_available():
        wanted = max(wanted, FEWEST_GPU_EPOCHS)
    # The backward pass costs two forward ones, in the blocks that are not frozen.
    passes = 3 - 2 * choices.frozen_blocks / (choices.spec.depth or 1)
    epoch_work = forward_work(choices.spec) * (photos * passes + min(scored, photos))
    affordable = budget.work / epoch_work
    return RunLength(batch, max(1, round(min(wanted, MOST_DEFAULT_EPOCHS, affordable))))


def forward_work(spec: EncoderSpec) -> float:
    """Returns the multiply-adds for one image, without attention's."""
    if spec.is_timm:
        return try_out(spec).work
    return math.prod(spec.grid) * spec.depth * spec.width * (4 * spec.width + 2 * spec.mlp_width)


def photo_sizes(samples: list[Sample]) -> dict[str, HeightWidth]:
    """Returns the height and width of the median photo and of the largest one."""
    height, width = _median_size(samples)
    largest = max(((sample["height"], sample["width"]) for sample in samples), key=math.prod)
    return {"median": (round(height), round(width)), "largest": largest}


def _median_size(samples: list[Sample]) -> tuple[float, float]:
    height = statistics.median(sample["height"] for sample in samples)
    width = statistics.median(sample["width"] for sample in samples)
    return height, width
