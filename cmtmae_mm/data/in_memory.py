"""The images that a Python program hands over."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cmtmae_mm.data.bands import Samples
from cmtmae_mm.data.decode import AS_STORED, Member, Source
from cmtmae_mm.data.ranges import reading_for
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.spec import ImageLoadOptions

CHANNELS = (1, 3, 4)


class InMemory:
    """Stands in for `ImageFiles`. An image's name is its index."""

    def __init__(self, images: Any, known: ImageLoadOptions, given: ImageLoadOptions) -> None:
        self.images = list(each_image(images, known.overridden(given)))
        self.root = images if isinstance(images, str | PathLike) else "the list"
        if not self.images:
            raise UserError("There are no images to embed.")
        self.reading, _ = reading_for(self.images, known, given)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> str:
        return str(index)

    def source(self, index: int) -> Source:
        return self.images[index]


def each_image(images: Any, reading: ImageLoadOptions = AS_STORED) -> Iterator[Source]:
    """From any IMAGES, or from one or several paths, PIL images or arrays."""
    if isinstance(images, str | PathLike):
        yield from gather_photos(Path(images)).sources()
    elif (
        isinstance(images, Iterable)
        and not isinstance(images, bytes)
        and getattr(images, "ndim", 0) not in (2, 3)
    ):
        for image in images:
            yield from each_image(image, reading)
    else:
        yield as_source(images, reading)


def as_source(image: Any, reading: ImageLoadOptions) -> Source:
    """Of one path, PIL image or array."""
    if isinstance(image, str | PathLike):
        return Path(image).expanduser()
    if isinstance(image, Image.Image | Member):
        return image
    if isinstance(image, np.ndarray | torch.Tensor) and image.ndim in (2, 3):
        return _picture(image.detach().cpu().numpy() if torch.is_tensor(image) else image, reading)
    raise UserError(
        f"Got a {type(image).__name__} that is no image; give paths, PIL images or arrays."
    )


def _picture(array: Any, reading: ImageLoadOptions) -> Image.Image | Samples:
    """Many bands come last. With a range, an array of floats is like a file of them."""
    has_range = isinstance(reading.range, tuple)
    if not array.size:
        raise UserError(f"An array of shape {array.shape} is empty.")
    if (
        array.ndim == 3
        and array.shape[2] not in CHANNELS
        and not (reading.bands and len(array) > 4)
    ):
        if len(array) not in CHANNELS:
            raise UserError(f"An array of shape {array.shape} is no image; give a batch as a list.")
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if (array.dtype.kind in "ui" and array.itemsize == 2) or (
        has_range and array.dtype.kind == "f"
    ):
        return Samples(np.atleast_3d(array))  # the data set's range applies, however dark it is
    if array.dtype != np.uint8:
        low, high = array.min(), array.max()
        if not 0 <= low <= high <= 255:
            raise UserError(
                f"An array has values from {low} to {high}; give 0 to 255, or 0.0 to 1.0."
            )
        shares = array.dtype.kind in "fb" and high <= 1
        array = (array.astype(np.float32) * (255 if shares else 1)).round().astype(np.uint8)
    return Samples(np.atleast_3d(array)) if reading.bands else Image.fromarray(array)
