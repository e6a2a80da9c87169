"""Decodes an image, whole or in part, to the pixels that a viewer shows.

An ordinary file is read by Pillow (`pictures.py`). One with more bits or other bands is read as a
`Raster` (`raster_files.py`), which the image options then bring to 8 bits.
"""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor

from cmtmae_mm.data.bands import Raster, data_tagged_as_alpha, has_deep_mode, is_data
from cmtmae_mm.data.pictures import (
    MAX_PIXELS,
    PILLOW_FORMATS,
    SIDEWAYS,
    TURNS_TO_UPRIGHT,
    is_sideways,
    orientation_of,
    photo_formats,
    raised_limits,
    upright,
    upright_rgb,
    upright_size,
)
from cmtmae_mm.data.raster_files import read_raster
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.runtime.files import digest_of_bytes

AS_STORED = ImageOptions()
BAND_BY_BAND = ImageOptions(bands=(1,))  # any choice of bands opens a file as a `Raster`


class DamagedImage(UserError):
    """A file gives no picture."""


class Member(NamedTuple):
    """A file within a tar shard."""

    shard: Path
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.shard}/{self.name}"


class OpenFile(NamedTuple):
    """A file that is opened once and read several times."""

    source: Path | Member
    file: IO[bytes]

    def __str__(self) -> str:
        return str(self.source)


class CropBox(NamedTuple):
    """A part of a picture, in shares of its width and height."""

    left: float
    top: float
    right: float
    bottom: float

    def in_pixels(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Returns the same four edges in a picture of this size, at least a pixel apart."""
        left = int(self.left * width)
        top = int(self.top * height)
        right = max(left + 1, round(self.right * width))
        bottom = max(top + 1, round(self.bottom * height))
        return left, top, right, bottom


class Dimensions(NamedTuple):
    """An image's size when it is upright."""

    width: int
    height: int
    is_turned: bool  # whether its EXIF orientation turns or mirrors it


Source = Path | Member | OpenFile | Image.Image | Raster
ChooseBox = Callable[[int, int], CropBox]  # from a picture's upright width and height


# Reading pixels.


def read_image(source: Source, reading: ImageOptions = AS_STORED) -> Image.Image:
    """Returns the upright picture in sRGB."""
    with _opened(source, reading) as content:
        picture, to_srgb = upright_rgb(_as_8_bit_picture(content, reading, source))
        return to_srgb.apply(picture) if to_srgb else picture


def read_pixels(
    source: Source, reading: ImageOptions = AS_STORED, region: Sequence[int] | None = None
) -> np.ndarray:
    """Returns uint8 (height, width, C), in RGB or with more bands.

    `region` is the left, top, right and bottom of a part to return, in pixels.
    """
    if not region:
        if reading.channels == 3:
            return np.asarray(read_image(source, reading))
        return _read_many_bands(source, reading)
    left, top, right, bottom = region
    if reading.channels == 3:
        return np.asarray(read_image(source, reading).crop((left, top, right, bottom)))
    return _read_many_bands(source, reading)[top:bottom, left:right]


def read_stored(path: Path) -> Image.Image:
    """Returns the upright picture with the values that the file holds, as a mask needs."""
    with _decoding(path) as file:
        return upright(Image.open(file, formats=PILLOW_FORMATS)).copy()


def read_whole(source: Source, size: tuple[int, int], reading: ImageOptions = AS_STORED) -> Tensor:
    """Returns the whole picture, resized to `size`, as uint8 (height, width, C)."""
    return read_crop(source, size, lambda width, height: CropBox(0, 0, 1, 1), reading)


def read_crop(
    source: Source, size: tuple[int, int], choose_box: ChooseBox, reading: ImageOptions = AS_STORED
) -> Tensor:
    """Returns the chosen part of the picture, resized to `size`, as uint8 (height, width, C)."""
    if reading.channels != 3:
        return _crop_many_bands(source, size, choose_box, reading)
    with _opened(source, reading) as content:
        image = _as_8_bit_picture(content, reading, source)
        box = choose_box(*upright_size(image))
        if image.format in ("JPEG", "MPO"):
            _decode_no_finer_than_needed(image, box, size)
        picture, to_srgb = upright_rgb(image)
        edges = box.in_pixels(*picture.size)
        if edges != (0, 0, *picture.size):
            picture = picture.crop(edges)
        pixels = torch.from_numpy(np.array(picture))
    pixels = resize_pixels(pixels, size)
    if to_srgb:  # this comes last, since it costs more for each pixel than decoding does
        converted = to_srgb.apply(Image.fromarray(pixels.numpy()))
        return torch.from_numpy(np.array(converted))
    return pixels


def resize_pixels(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Resizes uint8 (height, width, C) with Pillow's bicubic filter, which torch has vectorised."""
    if pixels.shape[:2] == tuple(size):
        return pixels
    planes = F.interpolate(pixels[None].permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
    return planes[0].permute(1, 2, 0)


def _decode_no_finer_than_needed(jpeg: Image.Image, box: CropBox, size: tuple[int, int]) -> None:
    """Has a JPEG decoded at 1/2, 1/4 or 1/8 of its size, if the box still has `size` pixels."""
    crop_height, crop_width = size
    width = math.ceil(crop_width / (box.right - box.left))
    height = math.ceil(crop_height / (box.bottom - box.top))
    jpeg.draft(None, (height, width) if is_sideways(jpeg) else (width, height))


def _crop_many_bands(
    source: Source, size: tuple[int, int], choose_box: ChooseBox, reading: ImageOptions
) -> Tensor:
    levels = _read_many_bands(source, reading)
    height, width, _ = levels.shape
    left, top, right, bottom = choose_box(width, height).in_pixels(width, height)
    return resize_pixels(torch.from_numpy(levels[top:bottom, left:right].copy()), size)


def _read_many_bands(source: Source, reading: ImageOptions) -> np.ndarray:
    """Returns more bands than a Pillow picture holds, upright and in 8 bits."""
    with _opened(source, reading) as raster:
        assert isinstance(raster, Raster)  # since bands are chosen
        levels = raster.levels(reading, source)
    turn = TURNS_TO_UPRIGHT.get(raster.orientation)
    if turn is None:
        return levels
    bands = [Image.fromarray(band).transpose(turn) for band in levels.transpose(2, 0, 1)]
    return np.dstack([np.asarray(band) for band in bands])


def _as_8_bit_picture(
    content: Image.Image | Raster, reading: ImageOptions, name: object
) -> Image.Image:
    if isinstance(content, Raster):
        return content.picture(reading, name)
    check_alpha(content, name)
    return content


def check_alpha(image: Image.Image, name: object) -> None:
    """Refuses a TIFF whose fourth band is data, which blending would destroy."""
    if not isinstance(image, TiffImageFile) or image.mode != "RGBA":
        return
    if is_data(np.asarray(image.getchannel("A")), image.tag_v2):
        raise data_tagged_as_alpha(name)


# Learning about an image.


def measure(source: Source, decode: bool = True) -> Dimensions:
    """Returns the image's size. The header has that, but only decoding finds a cut file."""
    with _opened(source, decode=decode) as content:
        if isinstance(content, Raster):
            orientation = content.orientation
            height, width, _ = content.values.shape
            if orientation in SIDEWAYS:
                width, height = height, width
        else:
            orientation = orientation_of(content)
            width, height = upright_size(content)
            if decode:
                content.draft(None, (1, 1))  # a JPEG's coarsest scale will do
                content.load()
    return Dimensions(width, height, is_turned=orientation in TURNS_TO_UPRIGHT)


def count_bands(source: Source) -> int:
    with _opened(source, BAND_BY_BAND) as raster:
        assert isinstance(raster, Raster)  # since bands are chosen
        return raster.values.shape[2]


def is_deep(source: Source) -> bool:
    """Whether the header shows more than 8 bits. A DICOM file says itself how it is shown."""
    with _opened(source, decode=False) as content:
        return content.is_deep if isinstance(content, Raster) else has_deep_mode(content)


def deep_values(source: Source, reading: ImageOptions) -> np.ndarray | None:
    """Returns the values from which a range is chosen, or None if the image needs no range."""
    with _opened(source, reading) as content:
        if not isinstance(content, Raster):
            return None
        values = content.visible_values(reading, source)  # this refuses wrong bands at any depth
        return values if content.is_deep and content.rendering is None else None


def dicom_values(source: Source) -> np.ndarray | None:
    """Returns a grey DICOM file's values in the units of a range, and None for any other file."""
    with _opened(source) as content:
        if isinstance(content, Raster) and content.rendering is not None:
            return content.visible_values(AS_STORED, source)
        return None


# Opening.


@contextmanager
def kept_open(source: Path | Member) -> Iterator[OpenFile]:
    """Yields a source that can be measured and then read without opening the file again."""
    with _decoding(source) as file:
        yield OpenFile(source, file)


def bytes_of(source: Path | Member | OpenFile) -> AbstractContextManager[IO[bytes]]:
    """Opens the source's bytes at their start."""
    if isinstance(source, OpenFile):
        source.file.seek(0)
        return nullcontext(source.file)
    if isinstance(source, Member):
        with source.shard.open("rb") as shard:
            shard.seek(source.offset)
            return io.BytesIO(shard.read(source.size))
    return open(source, "rb")


@contextmanager
def _opened(
    source: Source, reading: ImageOptions = AS_STORED, decode: bool = True
) -> Iterator[Image.Image | Raster]:
    """Yields an ordinary picture, not yet decoded, or else a `Raster`.

    Without `decode`, nothing is decoded, and only the result's size and type mean anything.
    """
    if isinstance(source, Raster):
        yield source
    elif isinstance(source, Image.Image):
        yield _picture_or_raster(source.copy(), reading, decode)
    else:
        with _decoding(source) as file:
            raster = read_raster(file, reading, decode)
            if raster is not None:
                yield raster
            else:
                yield _picture_or_raster(Image.open(file, formats=photo_formats()), reading, decode)


def _picture_or_raster(
    image: Image.Image, reading: ImageOptions, decode: bool
) -> Image.Image | Raster:
    if decode and (reading.bands or has_deep_mode(image)):
        return Raster.of_picture(upright(image))
    return image


@contextmanager
def _decoding(source: Path | Member | OpenFile) -> Iterator[IO[bytes]]:
    """Yields the open file, and turns any failure while it is open into a `DamagedImage`."""
    try:
        with raised_limits(), bytes_of(source) as file:
            if not file.read(1):
                raise DamagedImage(f"{source} is empty.")
            file.seek(0)
            yield file
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise DamagedImage(f"{source} has more than {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise DamagedImage(f"{source} is not a picture in a known format.") from None
    except Exception as error:  # decoders raise all kinds on damaged data
        cause = getattr(error, "strerror", None) or first_line(error)
        raise DamagedImage(f"{source} cannot be read: {cause}.") from error


def digest_of(source: Path | Member) -> str:
    with bytes_of(source) as file:
        return digest_of_bytes(file)
