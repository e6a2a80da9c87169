"""The images that a Python program hands over: paths, PIL images and arrays."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cmtmae_mm.data.bands import MOST_BANDS_LAST, RGB_BANDS, Raster, data_tagged_as_alpha, is_data
from cmtmae_mm.data.decode import AS_STORED, Member, Source, check_alpha
from cmtmae_mm.data.ranges import reading_for_embedding
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ALL_BANDS, ImageOptions

PICTURE_CHANNELS = (1, 3, 4)  # grey, RGB, and RGB with transparency


class InMemory:
    """A program's images behind the interface of `ImageFiles`. An image's name is its index."""

    def __init__(self, images: Any, known: ImageOptions, given: ImageOptions) -> None:
        self.images = list(each_image(images, known.overridden(given)))
        if not self.images:
            raise UserError("There are no images to embed.")
        self.root = images if isinstance(images, str | PathLike) else "the list"
        self.reading = reading_for_embedding(self.images, known, given).reading

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> str:
        return str(index)

    def source(self, index: int) -> Source:
        return self.images[index]


def each_image(images: Any, reading: ImageOptions = AS_STORED) -> Iterator[Source]:
    """Yields the sources in any IMAGES, or in one or several paths, PIL images or arrays."""
    if isinstance(images, str | PathLike):
        yield from gather_photos(Path(images)).sources()
    elif _is_several(images):
        for image in images:
            yield from each_image(image, reading)
    else:
        yield as_image_source(images, reading)


def _is_several(images: Any) -> bool:
    if isinstance(images, bytes | Member) or not isinstance(images, Iterable):
        return False
    return getattr(images, "ndim", None) not in (2, 3)


def as_image_source(image: Any, reading: ImageOptions) -> Source:
    """Returns one path, PIL image or array in a form that the decoder takes."""
    if isinstance(image, str | PathLike):
        return Path(image).expanduser()
    if isinstance(image, Member):
        return image
    if isinstance(image, Image.Image):
        if not reading.bands:
            check_alpha(image, "A TIFF image")
        return image
    if isinstance(image, np.ndarray | torch.Tensor) and image.ndim in (2, 3):
        array = image.detach().cpu().numpy() if isinstance(image, torch.Tensor) else image
        return _from_array(array, reading)
    raise UserError(
        f"Got a {type(image).__name__} that is no image; give paths, PIL images or arrays."
    )


def _from_array(array: np.ndarray, reading: ImageOptions) -> Image.Image | Raster:
    if not array.size:
        raise UserError(f"An array of shape {array.shape} is empty.")
    if array.ndim == 3 and _has_bands_first(array.shape, reading):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]

    # These are read as a file of them would be, in the data set's range however dark they are.
    has_16_bits = array.dtype.kind in "ui" and array.itemsize == 2
    is_float_with_range = array.dtype.kind == "f" and isinstance(reading.range, tuple)
    if has_16_bits or is_float_with_range:
        return Raster(np.atleast_3d(array))

    if array.dtype != np.uint8:
        array = _as_uint8(array)
    if reading.bands:
        return Raster(np.atleast_3d(array))
    if array.shape[2:] == (4,) and is_data(array[..., 3]):
        raise data_tagged_as_alpha(f"An array of shape {array.shape}")
    return Image.fromarray(array)


def _as_uint8(array: np.ndarray) -> np.ndarray:
    low, high = array.min(), array.max()
    if not 0 <= low <= high <= 255:
        raise UserError(f"An array has values from {low} to {high}; give 0 to 255, or 0.0 to 1.0.")
    holds_shares = array.dtype.kind in "fb" and high <= 1
    factor = 255 if holds_shares else 1
    return (array.astype(np.float32) * factor).round().astype(np.uint8)


def _has_bands_first(shape: tuple[int, ...], reading: ImageOptions) -> bool:
    """Whether an array is (bands, height, width), as rasterio and torch give it."""
    first, middle, last = shape
    if not reading.bands:
        if first not in PICTURE_CHANNELS and last not in PICTURE_CHANNELS:
            raise UserError(
                f"An array of shape {shape} is no grey or RGB image.\n"
                "Give a batch as a list, and choose among many bands with `bands`."
            )
        return last not in PICTURE_CHANNELS

    seems_first = _looks_like_bands(first, middle, last, reading)
    # The last axis is the usual place, so it need only be much the shortest.
    seems_last = _looks_like_bands(last, middle, first, reading) or 2 * last <= min(first, middle)
    if seems_first == seems_last:
        seems_first = _has_chosen_bands(first, reading)
        seems_last = _has_chosen_bands(last, reading)
    if seems_first and seems_last:
        raise UserError(
            f"An array of shape {shape} may have its bands first or last.\n"
            "Save it as a TIFF with planarconfig='separate' if first, or 'contig' if last."
        )
    if not _has_chosen_bands(first if seems_first else last, reading):
        raise UserError(
            f"An array of shape {shape} lacks band {max(reading.bands)}. Give other bands."
        )
    return seems_first


def _looks_like_bands(length: int, middle: int, opposite: int, reading: ImageOptions) -> bool:
    """Whether an outer axis of this length looks like the bands, beside the two other axes."""
    leaves_a_square = middle == opposite != length
    is_short = length <= MOST_BANDS_LAST and length < min(middle, opposite)
    is_all_chosen = length != middle and reading.bands == tuple(range(1, length + 1))
    return leaves_a_square or is_short or is_all_chosen


def _has_chosen_bands(count: int, reading: ImageOptions) -> bool:
    if reading.bands == ALL_BANDS:
        return True
    is_grey_as_rgb = count == 1 and reading.bands == RGB_BANDS
    return is_grey_as_rgb or count >= max(reading.bands)
