"""The overlapping tiles of a large photo, and what a task gives so that it can work in them."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.tasks.predictions import Thresholds

OVERLAP = 1 / 4  # at least, of a tile's side
FEWEST_EMPTY = 2  # tiles of a photo that are learnt from though they show no object
NOTHING = -1  # the label of a pixel at which nothing was found

HeightWidth = tuple[int, int]


class Rectangle(NamedTuple):
    """A region of a photo, such as a tile."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    def of(self, array: np.ndarray) -> np.ndarray:
        return array[self.top : self.bottom, self.left : self.right]


class ObjectSizes(NamedTuple):
    small: float  # the usual size of the small classes, in pixels
    large: float  # the size that a tile must hold


class Findings(NamedTuple):
    """What a model found at each pixel."""

    labels: np.ndarray  # NOTHING for the background
    scores: np.ndarray

    @property
    def found_share(self) -> float:
        return float(np.mean(self.labels != NOTHING))

    @property
    def sureness(self) -> float:
        """The mean score of what was found, or zero."""
        scores = self.scores[self.labels != NOTHING]
        return float(scores.mean()) if scores.size else 0.0


class Stitcher(ABC):
    """Joins what a model gives for the tiles of one photo, which come row by row."""

    @abstractmethod
    def add(self, tile: Rectangle, data_sample: Any) -> None: ...

    @abstractmethod
    def finish(self) -> Any:
        """Returns the data sample of the whole photo."""


class Tiler(ABC):
    """Cuts a task's labels into tiles, and joins its predictions."""

    @abstractmethod
    def object_sizes(self, samples: list[Sample]) -> ObjectSizes: ...

    @abstractmethod
    def cut(self, sample: Sample, tiles: list[Rectangle], folder: Path) -> list[Sample]:
        """Returns the tiles that are worth learning, as samples. Files go to `folder`."""

    @abstractmethod
    def stitcher(
        self, rows: list[list[Rectangle]], thresholds: Thresholds, keeps_probabilities: bool
    ) -> Stitcher: ...

    @abstractmethod
    def findings(self, data_sample: Any, size: tuple[int, ...]) -> Findings:
        """Reads what the model gave for a picture of this height and width."""


def tile_rows(photo: HeightWidth, tile: HeightWidth) -> list[list[Rectangle]]:
    """Spaces tiles evenly over a photo. A side that is shorter than the tile's is taken whole."""
    columns = _spans(photo[1], tile[1])
    return [
        [Rectangle(left, top, right, bottom) for left, right in columns]
        for top, bottom in _spans(photo[0], tile[0])
    ]


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    side = min(side, length)
    count = 1 + math.ceil((length - side) / (side * (1 - OVERLAP)))
    return [(start, start + side) for start in map(round, np.linspace(0, length - side, count))]


def tiles_of(sample: Sample, tile: HeightWidth) -> list[Rectangle]:
    rows = tile_rows((sample["height"], sample["width"]), tile)
    return [region for row in rows for region in row]


def worth_learning(sample: Sample, shows_object: dict[Rectangle, bool]) -> list[Rectangle]:
    """Returns the tiles that show an object, and no more empty ones than that."""
    empty = [tile for tile in shows_object if not shows_object[tile]]
    count = min(len(empty), max(FEWEST_EMPTY, sum(shows_object.values())))
    kept_empty = set(Random(sample.get("digest")).sample(empty, count))
    return [tile for tile in shows_object if shows_object[tile] or tile in kept_empty]


def tile_sample(sample: Sample, tile: Rectangle) -> Sample:
    """Returns the sample of one tile, which `LoadAsDisplayed` cuts out of the photo."""
    return sample | {"width": tile.width, "height": tile.height, "window": list(tile)}
