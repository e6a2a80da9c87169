"""The sizes of the `adapt` recipe. On a CPU they keep any start to about the same minutes."""

import math

import torch

from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import EncoderSpec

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
