"""How an image of any shape is brought to an encoder's input size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cmtmae_mm.data.boxes import centre_box
from cmtmae_mm.data.decode import Box, DamagedImage, Source, measure, read_crop, read_whole
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.spec import CROP_SHARE, Reading

LONG, MOST_TILES = 2, 64


class Fitted(NamedTuple):
    tiles: Tensor  # uint8 (tiles, 3, height, width)
    seen: float  # the share of the image


class Unreadable(UserError):
    """None of the images can be read."""


def fit_image(source: Source, size: tuple[int, int], reading: Reading) -> Fitted:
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


def _read(source: Source, size: tuple[int, int], reading: Reading) -> Tensor:
    return read_whole(source, size, reading).permute(2, 0, 1)


class _FittedImages(Dataset):
    def __init__(self, files: ImageFiles, size: tuple[int, int], reading: Reading) -> None:
        self.files, self.size, self.reading = files, size, reading

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[str, Fitted | UserError]:
        try:
            return self.files[index], fit_image(self.files.source(index), self.size, self.reading)
        except UserError as error:  # a worker would wrap it in its traceback
            return self.files[index], error


def fitted_batches(
    files: ImageFiles, size: tuple[int, int], reading: Reading, batch_size: int, workers: int = 0
) -> Iterator[dict[str, Fitted]]:
    """The files in order, by name. A damaged one is named and left out."""
    images, found = _FittedImages(files, size, reading), False
    for items in DataLoader(images, batch_size, num_workers=workers, collate_fn=list):
        for error in (item for _, item in items if isinstance(item, UserError)):
            if not isinstance(error, DamagedImage):
                raise error
            warn(f"Skipped: {error}")
        if batch := {name: item for name, item in items if isinstance(item, Fitted)}:
            found = True
            yield batch
    if not found:
        raise Unreadable(f"None of the images in {files.root} can be read.")
