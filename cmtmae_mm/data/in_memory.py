"""The images that a Python program hands over."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cmtmae_mm.data.bands import MOST_BANDS_LAST, Samples, data_tagged_as_alpha, is_data
from cmtmae_mm.data.decode import AS_STORED, Member, Source, check_alpha
from cmtmae_mm.data.ranges import reading_for_encoder
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions

CHANNELS = (1, 3, 4)
Bands = tuple[int, ...] | str  # those listed, or all


class InMemory:
    """Stands in for `ImageFiles`. An image's name is its index."""

    def __init__(self, images: Any, known: ImageOptions, given: ImageOptions) -> None:
        self.images = list(each_image(images, known.overridden(given)))
        self.root = images if isinstance(images, str | PathLike) else "the list"
        if not self.images:
            raise UserError("There are no images to embed.")
        self.reading, _ = reading_for_encoder(self.images, known, given)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> str:
        return str(index)

    def source(self, index: int) -> Source:
        return self.images[index]


def each_image(images: Any, reading: ImageOptions = AS_STORED) -> Iterator[Source]:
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


def as_source(image: Any, reading: ImageOptions) -> Source:
    """Of one path, PIL image or array."""
    if isinstance(image, str | PathLike):
        return Path(image).expanduser()
    if isinstance(image, Image.Image) and not reading.bands:
        check_alpha(image, "A TIFF image")
    if isinstance(image, Image.Image | Member):
        return image
    if isinstance(image, np.ndarray | torch.Tensor) and image.ndim in (2, 3):
        return _picture(image.detach().cpu().numpy() if torch.is_tensor(image) else image, reading)
    raise UserError(
        f"Got a {type(image).__name__} that is no image; give paths, PIL images or arrays."
    )


def _picture(array: Any, reading: ImageOptions) -> Image.Image | Samples:
    """With a range, an array of floats is like a file of them."""
    has_range = isinstance(reading.range, tuple)
    if not array.size:
        raise UserError(f"An array of shape {array.shape} is empty.")
    if array.ndim == 3 and _has_bands_first(array.shape, reading.bands):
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
    if reading.bands:
        return Samples(np.atleast_3d(array))
    if array.shape[2:] == (4,) and is_data(array[..., 3]):
        raise data_tagged_as_alpha(f"An array of shape {array.shape}")
    return Image.fromarray(array)


def _has_bands_first(shape: tuple[int, ...], bands: Bands | None) -> bool:
    """Whether an array is (bands, height, width), as rasterio and torch give it."""
    first, middle, last = shape
    if not bands:
        if first not in CHANNELS and last not in CHANNELS:
            raise UserError(
                f"An array of shape {shape} is no grey or RGB image.\n"
                "Give a batch as a list, and choose among many bands with `bands`."
            )
        return last not in CHANNELS
    seems_first = _seems_bands(first, middle, last, bands)
    # The last axis is the usual place, so it need only be much the shortest.
    seems_last = _seems_bands(last, middle, first, bands) or 2 * last <= min(first, middle)
    if seems_first == seems_last:
        seems_first, seems_last = _holds(first, bands), _holds(last, bands)
    if seems_first and seems_last:
        raise UserError(
            f"An array of shape {shape} may have its bands first or last.\n"
            "Save it as a TIFF with planarconfig='separate' if first, or 'contig' if last."
        )
    if not _holds(first if seems_first else last, bands):
        raise UserError(f"An array of shape {shape} lacks band {max(bands)}. Give other bands.")
    return seems_first


def _seems_bands(count: int, middle: int, other: int, bands: Bands) -> bool:
    """Whether an outer axis of this length looks like the bands, beside the two other axes."""
    leaves_a_square = middle == other != count
    is_short = count <= MOST_BANDS_LAST and count < min(middle, other)
    is_all_wanted = count != middle and bands == tuple(range(1, count + 1))
    return leaves_a_square or is_short or is_all_wanted


def _holds(count: int, bands: Bands) -> bool:
    """A grey picture serves as RGB."""
    return isinstance(bands, str) or count >= max(bands) or (count, bands) == (1, (1, 2, 3))
