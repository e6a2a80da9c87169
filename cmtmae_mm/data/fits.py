"""Brings an image of any shape to an encoder's input size: cropped, whole, or as tiles."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.decode import CropBox, Source, measure, read_crop, read_whole
from cmtmae_mm.data.in_memory import InMemory
from cmtmae_mm.data.loading import load_batches
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.weights.spec import CROP_SHARE

LONGEST_CROPPED = 2  # in inputs laid end to end; a longer image is tiled, unless a fit is given
MOST_TILES = 64  # of one image


class Fitted(NamedTuple):
    """An image at the input size. A crop or a whole image is a single tile."""

    tiles: Tensor  # uint8 (tiles, C, height, width)
    seen: float  # the share of the image that they show


class FittedBatch(NamedTuple):
    """Several images at the input size."""

    names: list[str]
    tiles: Tensor  # of all the images, one after another
    counts: list[int]  # of each image's tiles
    seen: list[float]


class NoReadableImage(UserError):
    """None of the images can be read."""


class _TooLongToCrop(UserError):
    """Leaves the decoder before it has decoded anything. It lets only a `UserError` through."""


def fit_image(source: Source, size: tuple[int, int], reading: ImageOptions) -> Fitted:
    """Fits the image as `reading.fit` says. Without that, it is cropped, or tiled if it is long."""
    if reading.fit == "whole":
        pixels = read_whole(source, size, reading)
        return Fitted(pixels.permute(2, 0, 1)[None], seen=1.0)
    if reading.fit == "tiles":
        return _tiled(source, size, reading)
    try:
        return _cropped(source, size, reading)
    except _TooLongToCrop:
        return _tiled(source, size, reading)


def _cropped(source: Source, size: tuple[int, int], reading: ImageOptions) -> Fitted:
    input_height, input_width = size
    seen = 1.0

    def choose_box(width: int, height: int) -> CropBox:
        nonlocal seen
        is_long = not 1 / LONGEST_CROPPED <= _relative_width(width, height, size) <= LONGEST_CROPPED
        if is_long and reading.fit is None:
            raise _TooLongToCrop
        box = centre_box(width, height, input_width / input_height, CROP_SHARE)
        seen = (box.right - box.left) * (box.bottom - box.top)
        return box

    pixels = read_crop(source, size, choose_box, reading)
    return Fitted(pixels.permute(2, 0, 1)[None], seen)


def _tiled(source: Source, size: tuple[int, int], reading: ImageOptions) -> Fitted:
    """Resizes the image to a strip as narrow as the input, and covers that with tiles."""
    input_height, input_width = size
    image = measure(source, decode=False)
    ratio = _relative_width(image.width, image.height, size)
    ratio = min(max(ratio, 1 / MOST_TILES), MOST_TILES)
    if ratio > 1:
        strip = read_whole(source, (input_height, round(input_width * ratio)), reading)
        lefts = _tile_starts(strip.shape[1] - input_width, tiles_long=ratio)
        tiles = [strip[:, left : left + input_width] for left in lefts]
    else:
        strip = read_whole(source, (round(input_height / ratio), input_width), reading)
        tops = _tile_starts(strip.shape[0] - input_height, tiles_long=1 / ratio)
        tiles = [strip[top : top + input_height] for top in tops]
    return Fitted(torch.stack([tile.permute(2, 0, 1) for tile in tiles]), seen=1.0)


def _tile_starts(last_start: int, tiles_long: float) -> list[int]:
    count = math.ceil(round(tiles_long, 2))
    return [round(start) for start in torch.linspace(0, last_start, count).tolist()]


def _relative_width(width: int, height: int, size: tuple[int, int]) -> float:
    """Returns how many inputs wide an image is when it is one input high."""
    input_height, input_width = size
    return width / height * input_height / input_width


def centre_box(width: int, height: int, aspect: float, share: float = 1.0) -> CropBox:
    """Returns the largest centred box that is `aspect` times as wide as high, shrunk by `share`."""
    box_width = share * min(1, aspect * height / width)
    box_height = share * min(1, width / (aspect * height))
    return CropBox(
        left=(1 - box_width) / 2,
        top=(1 - box_height) / 2,
        right=(1 + box_width) / 2,
        bottom=(1 + box_height) / 2,
    )


def fitted_batches(
    files: ImageFiles | InMemory, size: tuple[int, int], batch_size: int = 64
) -> Iterator[FittedBatch]:
    """Yields the images in order. A damaged one is named and left out."""
    batches = load_batches(
        partial(_fit_at, files, size),
        count=len(files),
        batch_size=batch_size,
        image_bytes=files.reading.channels * math.prod(size),
        forks=isinstance(files, ImageFiles),  # a worker would move a caller's file offsets
    )
    has_read_any = False
    for batch in batches:
        has_read_any = True
        images = batch.values()
        yield FittedBatch(
            names=[files[index] for index in batch],
            tiles=torch.cat([image.tiles for image in images]),
            counts=[len(image.tiles) for image in images],
            seen=[image.seen for image in images],
        )
    if not has_read_any:
        raise NoReadableImage(f"None of the images in {files.root} can be read.")


def _fit_at(files: ImageFiles | InMemory, size: tuple[int, int], index: int) -> Fitted:
    return fit_image(files.source(index), size, files.reading)


class CentreCrops:
    """The centre crops of some files, which are decoded once for each size and number."""

    BATCH = 32

    def __init__(self, files: ImageFiles) -> None:
        self.files = files.read_with(replace(files.reading, fit="crop"))
        self._decoded: dict[tuple[int, tuple[int, int]], list[FittedBatch]] = {}

    def batches(self, limit: int, size: tuple[int, int]) -> list[FittedBatch]:
        """Returns the crops of at most `limit` of the images, evenly spaced."""
        count = min(limit, len(self.files))
        if (count, size) not in self._decoded:
            batches = fitted_batches(self.files.spread(count), size, self.BATCH)
            self._decoded[count, size] = list(batches)
        return self._decoded[count, size]
