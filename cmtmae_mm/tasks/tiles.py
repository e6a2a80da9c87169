"""The overlapping tiles of a large photo."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.samples import Sample

OVERLAP = 1 / 4  # at least, of a tile's side
FEWEST_EMPTY = 2
Size = tuple[int, int]  # height and width
OFF, SMALLEST_TILE = "off", 32
Tile = int | Sequence[int] | str | None  # as a user gives it


class Window(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    def of(self, array: np.ndarray) -> np.ndarray:
        return array[self.top : self.bottom, self.left : self.right]


def checked_tile(tile: Tile, is_dense: bool) -> Any:
    """A height and width, OFF, or None for the default."""
    if tile is None or tile == OFF:
        return tile
    if not is_dense:
        raise UserError("--tile is for `segment` and `detect`. A classifier sees the whole photo.")
    size = (tile, tile) if isinstance(tile, int) else tuple(tile)
    if len(size) != 2 or not all(isinstance(side, int) and side >= SMALLEST_TILE for side in size):
        raise UserError(f"--tile is {tile}; give `off`, or sides of {SMALLEST_TILE} px or more.")
    return size


def windows(photo: Size, tile: Size) -> list[list[Window]]:
    """Row by row, evenly spaced. A side that is shorter than the tile's is taken whole."""
    rows, columns = map(_spans, photo, tile)
    return [[Window(left, top, right, bottom) for left, right in columns] for top, bottom in rows]


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    side = min(side, length)
    count = 1 + math.ceil((length - side) / (side * (1 - OVERLAP)))
    return [(start, start + side) for start in map(round, np.linspace(0, length - side, count))]


def worth_learning(sample: Sample, tiles: list[Window], filled: list[bool]) -> list[Window]:
    """Those that show an object, and no more empty ones than that."""
    empty = [tile for tile, own in zip(tiles, filled, strict=True) if not own]
    count = min(len(empty), max(FEWEST_EMPTY, sum(filled)))
    dropped = set(empty) - set(Random(sample.get("digest")).sample(empty, count))
    return [tile for tile in tiles if tile not in dropped]


def tile_sample(sample: Sample, window: Window) -> Sample:
    """`LoadAsDisplayed` cuts it out."""
    size = {"width": window.right - window.left, "height": window.bottom - window.top}
    return sample | size | {"window": list(window)}
