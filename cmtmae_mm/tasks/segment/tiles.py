"""Masks, from a photo to its tiles and back."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from torch import Tensor

from cmtmae_mm.data.decode import read_stored
from cmtmae_mm.labels.masks import with_mask
from cmtmae_mm.labels.samples import IGNORED, Sample
from cmtmae_mm.tasks.predictions import Thresholds, winning_class
from cmtmae_mm.tasks.tiles import (
    NOTHING,
    Findings,
    ObjectSizes,
    Rectangle,
    Stitcher,
    Tiler,
    tile_sample,
    worth_learning,
)

BACKGROUND_CLASS = 0
MOST_MASKS_READ = 100  # to learn what a set's objects are like
MOST_PROBABILITIES = 2**27  # that are kept of one photo


def true_mask(sample: Sample) -> np.ndarray:
    return np.array(read_stored(Path(sample["seg_map_path"])))


def pixel_probabilities(data_sample: Any) -> Tensor:
    """Returns (classes, height, width)."""
    return data_sample.seg_logits.data.float().softmax(0)


class MaskTiler(Tiler):
    def object_sizes(self, samples: list[Sample]) -> ObjectSizes:
        """A size is four times the area over the outline: a square's side, or two crack widths."""
        areas, outlines = np.zeros((2, IGNORED + 1))
        for sample in samples[:: math.ceil(len(samples) / MOST_MASKS_READ)]:
            mask = true_mask(sample)
            areas += np.bincount(mask.ravel(), minlength=len(areas))
            for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
                is_edge = first != second
                both_sides = np.append(first[is_edge], second[is_edge])
                outlines += np.bincount(both_sides, minlength=len(outlines))
        sizes = [4 * areas[label] / outlines[label] for label in np.flatnonzero(outlines[:IGNORED])]
        small = np.quantile(sizes or [math.inf], 0.25, method="lower")
        return ObjectSizes(small=float(small), large=0)

    def cut(self, sample: Sample, tiles: list[Rectangle], folder: Path) -> list[Sample]:
        mask = true_mask(sample)
        is_object = (mask != BACKGROUND_CLASS) & (mask != IGNORED)
        kept = worth_learning(sample, {tile: bool(tile.of(is_object).any()) for tile in tiles})
        return [with_mask(tile_sample(sample, tile), tile.of(mask), folder) for tile in kept]

    def stitcher(
        self, rows: list[list[Rectangle]], thresholds: Thresholds, keeps_probabilities: bool
    ) -> Stitcher:
        last = rows[-1][-1]
        return MaskStitcher(last.bottom, last.right, thresholds, keeps_probabilities)

    def findings(self, data_sample: Any, size: tuple[int, ...]) -> Findings:
        best = pixel_probabilities(data_sample).max(0)
        labels = best.indices.numpy()
        return Findings(np.where(labels == BACKGROUND_CLASS, NOTHING, labels), best.values.numpy())


class MaskStitcher(Stitcher):
    """Each tile's probabilities fade out to its edges. One row of tiles is held at a time."""

    def __init__(
        self, height: int, width: int, thresholds: Thresholds, keeps_probabilities: bool
    ) -> None:
        self._thresholds = thresholds
        self._keeps_probabilities = keeps_probabilities
        self._mask = torch.zeros(height, width, dtype=torch.uint8)
        self._logits: list[Tensor] = []  # of the rows of pixels that are decided
        self._top = 0  # of the strip
        self._strip = torch.empty(0)  # the summed probabilities of the rows that are not

    def add(self, tile: Rectangle, data_sample: Any) -> None:
        probabilities = pixel_probabilities(data_sample)
        if tile.left == 0:
            self._move_strip(tile, classes=len(probabilities))
        faded = probabilities * _fade(tile.height)[:, None] * _fade(tile.width)
        self._strip[..., tile.left : tile.right] += faded

    def finish(self) -> Any:
        from mmseg.structures import SegDataSample

        self._decide_above(len(self._mask))
        data_sample = SegDataSample(pred_sem_seg=PixelData(data=self._mask[None]))
        if self._logits:
            data_sample.seg_logits = PixelData(data=torch.cat(self._logits, 1))
        return data_sample

    def _move_strip(self, tile: Rectangle, classes: int) -> None:
        """Makes the strip cover a new row of tiles."""
        if tile.top == 0:
            self._strip = torch.zeros(classes, 0, self._mask.shape[1])
        else:
            self._decide_above(tile.top)
        self._strip = F.pad(self._strip, (0, 0, 0, tile.height - self._strip.shape[1]))

    def _decide_above(self, row: int) -> None:
        summed, self._strip = self._strip.tensor_split([row - self._top], dim=1)
        probabilities = summed / summed.sum(0)
        self._mask[self._top : row], _ = winning_class(probabilities, self._thresholds)
        self._top = row
        if self._keeps_probabilities and len(summed) * self._mask.numel() <= MOST_PROBABILITIES:
            self._logits.append(probabilities.log().half())


def _fade(length: int) -> Tensor:
    """Returns weights that peak in the middle, and are small but not zero at the ends."""
    return torch.bartlett_window(length + 2, periodic=False)[1:-1] ** 2
