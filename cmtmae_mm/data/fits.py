"""How an image of any shape is brought to an encoder's input size."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.decode import Box, Source, measure, read_crop, read_whole
from cmtmae_mm.data.in_memory import InMemory
from cmtmae_mm.data.loading import load_batches
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.weights.spec import CROP_SHARE

MAX_STRETCH = 4 / 3


def centre_box(width: int, height: int, aspect: float, share: float = 1.0) -> Box:
    """The largest centred box whose width is `aspect` times its height, shrunk by `share`."""
    across = share * min(1, aspect * height / width)
    down = share * min(1, width / (aspect * height))
    return (1 - across) / 2, (1 - down) / 2, (1 + across) / 2, (1 + down) / 2


def random_box(
    width: int,
    height: int,
    aspect: float,
    area: tuple[float, float],
    random: Random,
    centres_in_strips: bool = False,
) -> Box:
    """MAE's random resized crop around `aspect`. torchvision's takes no generator of its own.

    Where that finds no room, as in a strip, `area` is a share of the largest box that fits. With
    `centres_in_strips`, it is that box, centred.
    """
    for _ in range(10):
        pixels = width * height * random.uniform(*area)
        ratio = aspect * MAX_STRETCH ** random.uniform(-1, 1)
        across, down = math.sqrt(pixels * ratio) / width, math.sqrt(pixels / ratio) / height
        if across <= 1 and down <= 1:
            left, top = random.uniform(0, 1 - across), random.uniform(0, 1 - down)
            return left, top, left + across, top + down
    nearest = min(max(width / height, aspect / MAX_STRETCH), aspect * MAX_STRETCH)
    if centres_in_strips:
        return centre_box(width, height, nearest)
    margin_x, margin_y, _, _ = centre_box(width, height, nearest, math.sqrt(random.uniform(*area)))
    left, top = random.uniform(0, 2 * margin_x), random.uniform(0, 2 * margin_y)
    return left, top, left + 1 - 2 * margin_x, top + 1 - 2 * margin_y


LONG, MOST_TILES = 2, 64


class Fitted(NamedTuple):
    tiles: Tensor  # uint8 (tiles, 3, height, width)
    seen: float  # the share of the image


class FittedBatch(NamedTuple):
    names: list[str]
    tiles: Tensor  # of all its images
    counts: list[int]  # of each image's tiles
    seen: list[float]


class Unreadable(UserError):
    """None of the images can be read."""


def fit_image(source: Source, size: tuple[int, int], reading: ImageOptions) -> Fitted:
    """Without a `reading.fit`, it crops, or tiles what is over twice as long as the input."""
    (height, width), fit, boxes = size, reading.fit, []

    def centre(across: int, down: int) -> Box:
        if fit is None and not 1 / LONG <= across / down * height / width <= LONG:
            raise _IsLong
        boxes.append(centre_box(across, down, width / height, CROP_SHARE))
        return boxes[0]

    if fit == "whole":
        return Fitted(_read(source, size, reading)[None], 1.0)
    if fit != "tiles":
        try:
            crop = read_crop(source, size, centre, reading).permute(2, 0, 1)
        except _IsLong:
            pass
        else:
            left, top, right, bottom = boxes[0]
            return Fitted(crop[None], (right - left) * (bottom - top))
    across, down, _ = measure(source, decode=False)
    ratio = min(max(across / down * height / width, 1 / MOST_TILES), MOST_TILES)
    axis, length = (2, ratio) if ratio > 1 else (1, 1 / ratio)
    strip = _read(source, (round(height / min(1, ratio)), round(width * max(1, ratio))), reading)
    starts = torch.linspace(0, strip.shape[axis] - size[axis - 1], math.ceil(round(length, 2)))
    return Fitted(
        torch.stack([strip.narrow(axis, round(s), size[axis - 1]) for s in starts.tolist()]), 1.0
    )


class _IsLong(UserError):
    """Leaves the decoder before it has decoded anything."""


def _read(source: Source, size: tuple[int, int], reading: ImageOptions) -> Tensor:
    return read_whole(source, size, reading).permute(2, 0, 1)


def _fit(files: ImageFiles | InMemory, size: tuple[int, int], index: int) -> Fitted:
    return fit_image(files.source(index), size, files.reading)


def fitted_batches(
    files: ImageFiles | InMemory, size: tuple[int, int], batch_size: int = 64
) -> Iterator[FittedBatch]:
    """The images in order. A damaged one is named and left out."""
    forks = isinstance(files, ImageFiles)  # a worker would move a caller's file offsets
    load, names = partial(_fit, files, size), None
    for batch in load_batches(
        load, len(files), batch_size, files.reading.channels * math.prod(size), forks
    ):
        names, (tiles, seen) = [files[index] for index in batch], zip(*batch.values(), strict=True)
        yield FittedBatch(names, torch.cat(tiles), list(map(len, tiles)), list(seen))
    if not names:
        raise Unreadable(f"None of the images in {files.root} can be read.")


class CentreCrops:
    """Of some files. Each size and number is decoded once, and then kept in memory."""

    BATCH = 32

    def __init__(self, files: ImageFiles) -> None:
        self.files = files.read_with(replace(files.reading, fit="crop"))
        self._decoded: dict[tuple, list[FittedBatch]] = {}

    def batches(self, limit: int, size: tuple[int, int]) -> list[FittedBatch]:
        """At most `limit` of the images, evenly spaced."""
        if (key := (min(limit, len(self.files)), size)) not in self._decoded:
            self._decoded[key] = list(fitted_batches(self.files.spread(limit), size, self.BATCH))
        return self._decoded[key]
