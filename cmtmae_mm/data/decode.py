"""From a file to the RGB picture that a viewer shows."""

import io
import math
import struct
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor

from cmtmae_mm.data.bands import (
    MAX_PIXELS,
    Samples,
    data_tagged_as_alpha,
    is_data,
    read_samples,
    samples_of,
)
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.image_options import ImageOptions

MAX_TEXT = 64 * 2**20  # of a PNG's text or colour profile

_lock = threading.Lock()
_decoders = 0
_undo = ExitStack()


@contextmanager
def raised_limits() -> Iterator[None]:
    """The first thread that decodes raises them, and the last gives the program its own back."""
    global _decoders
    with _lock:
        if not _decoders:
            _undo.enter_context(_our_settings())
        _decoders += 1
    try:
        yield
    finally:
        with _lock:
            _decoders -= 1
            if not _decoders:
                _undo.close()


@contextmanager
def _our_settings() -> Iterator[None]:
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    # Pillow warns above its limit of pixels, and refuses above twice that.
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = MAX_PIXELS // 2, MAX_TEXT
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = limits


FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")
SIDEWAYS = (5, 6, 7, 8)
# By EXIF orientation. Pillow's `exif_transpose` also rewrites the tags, which fails on odd ones.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the picture


class DamagedImage(UserError):
    """A file that gives no picture."""


class Member(NamedTuple):
    """A file within a tar shard."""

    shard: Path
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.shard}/{self.name}"


class OpenFile(NamedTuple):
    """A file that is read more than once, for one `open`."""

    source: Path | Member
    file: IO[bytes]

    def __str__(self) -> str:
        return str(self.source)


Source = Path | Member | OpenFile | Image.Image | Samples
AS_STORED = ImageOptions()


def read_image(source: Source, reading: ImageOptions = AS_STORED) -> Image.Image:
    with _opened(source, reading.bands) as content:
        picture, to_srgb = _upright_rgb(_with_8_bits(content, reading, source))
        return to_srgb.apply(picture) if to_srgb else picture


def read_pixels(
    source: Source, reading: ImageOptions = AS_STORED, window: Sequence[int] | None = None
) -> np.ndarray:
    """uint8 (height, width, C): RGB, or more bands. `window` is as for Pillow's `crop`."""
    if reading.channels == 3:
        picture = read_image(source, reading)
        return np.asarray(picture.crop(tuple(window)) if window else picture)  # type: ignore[arg-type]
    left, top, right, bottom = window or (0, 0, None, None)
    return _upright_bands(source, reading)[top:bottom, left:right]


def count_bands(source: Source) -> int:
    with _opened(source, (1,)) as content:
        return content.values.shape[2] if isinstance(content, Samples) else 3


def _upright_bands(source: Source, reading: ImageOptions) -> np.ndarray:
    with _opened(source, reading.bands) as content:
        assert isinstance(content, Samples)  # as bands are chosen
        levels, turn = content.levels(reading, source), _UPRIGHT.get(content.orientation)
    if turn is None:
        return levels
    planes = (Image.fromarray(band).transpose(turn) for band in levels.transpose(2, 0, 1))
    return np.dstack(list(map(np.asarray, planes)))


def read_stored(path: Path) -> Image.Image:
    """Upright, but with the values that the file holds, as a mask needs."""
    with _decoding(path) as file:
        return _upright(Image.open(file, formats=FORMATS)).copy()


def measure(source: Source, decode: bool = True) -> tuple[int, int, bool]:
    """The upright width and height, and whether EXIF turns it. Decoding also finds a cut file."""
    with _opened(source, decode=decode) as content:
        if isinstance(content, Samples):
            (height, width, _), turn = content.values.shape, content.orientation
            return (height, width, True) if turn in SIDEWAYS else (width, height, turn in _UPRIGHT)
        size, turned = _upright_size(content), _orientation(content) in _UPRIGHT
        if decode:
            content.draft(None, (1, 1))
            content.load()
        return *size, turned


def is_deep(source: Source) -> bool:
    """Whether the header shows more than 8 bits. A DICOM file has its own window instead."""
    with _opened(source, decode=False) as content:
        return content.is_deep if isinstance(content, Samples) else content.mode[0] in "IF"


def deep_values(source: Source, bands: tuple[int, ...] | None) -> np.ndarray | None:
    """All the values that are data, if the file is deeper than 8 bits."""
    with _opened(source, bands) as content:
        if not isinstance(content, Samples):
            return None
        values = content.measured(bands, source)
        return values if content.is_deep and content.shown is None else None


def rescaled_values(source: Source) -> np.ndarray | None:
    """Those of a grey DICOM file, to which a range applies in place of its window."""
    with _opened(source) as content:
        if isinstance(content, Samples) and content.shown is not None:
            return content.measured(None, source)
        return None


def read_crop(
    source: Source,
    size: tuple[int, int],
    choose_box: Callable[[int, int], Box],
    reading: ImageOptions = AS_STORED,
) -> Tensor:
    """The box chosen for the picture's width and height, as uint8 (height, width, C) of `size`."""
    if reading.channels != 3:
        bands = _upright_bands(source, reading)
        x, y, *far = _in_pixels(choose_box(*bands.shape[1::-1]), *bands.shape[1::-1])
        return _resized(torch.from_numpy(bands[y : far[1], x : far[0]].copy()), size)
    with _opened(source, reading.bands) as content:
        image = _with_8_bits(content, reading, source)
        left, top, right, bottom = choose_box(*_upright_size(image))
        needed = math.ceil(size[1] / (right - left)), math.ceil(size[0] / (bottom - top))
        if image.format in ("JPEG", "MPO"):  # decodes at 1/2, 1/4 or 1/8
            image.draft(None, needed[::-1] if _is_sideways(image) else needed)
        picture, to_srgb = _upright_rgb(image)
        box = _in_pixels((left, top, right, bottom), *picture.size)
        pixels = torch.from_numpy(
            np.array(picture if box == (0, 0, *picture.size) else picture.crop(box))
        )
    pixels = _resized(pixels, size)
    if to_srgb:  # last, since it costs more for each pixel than decoding does
        return torch.from_numpy(np.array(to_srgb.apply(Image.fromarray(pixels.numpy()))))
    return pixels


def _in_pixels(box: Box, width: int, height: int) -> tuple[int, int, int, int]:
    x, y = int(box[0] * width), int(box[1] * height)
    return x, y, max(x + 1, round(box[2] * width)), max(y + 1, round(box[3] * height))


def _resized(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """torch's uint8 kernel is Pillow's filter, vectorised."""
    if pixels.shape[:2] == tuple(size):
        return pixels
    planes = F.interpolate(pixels[None].permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
    return planes[0].permute(1, 2, 0)


def read_whole(source: Source, size: tuple[int, int], reading: ImageOptions = AS_STORED) -> Tensor:
    """As `read_crop`, for all of the picture."""
    return read_crop(source, size, lambda *_: (0, 0, 1, 1), reading)


@contextmanager
def kept_open(source: Path | Member) -> Iterator[OpenFile]:
    with _decoding(source) as file:
        yield OpenFile(source, file)


def _with_8_bits(
    content: Image.Image | Samples, reading: ImageOptions, name: object
) -> Image.Image:
    if isinstance(content, Samples):
        return content.picture(reading, name)
    check_alpha(content, name)
    return content


def check_alpha(image: Image.Image, name: object) -> None:
    """Refuses a TIFF whose fourth band is data, which blending would destroy."""
    if not isinstance(image, TiffImageFile) or image.mode != "RGBA":
        return
    if is_data(np.asarray(image.getchannel("A")), image.tag_v2):
        raise data_tagged_as_alpha(name)


@contextmanager
def _opened(
    source: Source, bands: tuple[int, ...] | None = None, decode: bool = True
) -> Iterator[Image.Image | Samples]:
    """An ordinary file is not decoded yet. Without `decode`, no file is."""

    def sorted_out(image: Image.Image) -> Image.Image | Samples:
        special = bands or image.mode[0] in "IF"
        return samples_of(_upright(image)) if special and decode else image

    if isinstance(source, Image.Image | Samples):
        yield source if isinstance(source, Samples) else sorted_out(source.copy())
        return
    with _decoding(source) as file:
        samples = read_samples(file, bool(bands), decode)
        yield samples or sorted_out(Image.open(file, formats=_formats()))


@contextmanager
def _decoding(source: Path | Member | OpenFile) -> Iterator[IO[bytes]]:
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


def bytes_of(source: Path | Member | OpenFile) -> AbstractContextManager[IO[bytes]]:
    if isinstance(source, OpenFile):
        source.file.seek(0)
        return nullcontext(source.file)
    if not isinstance(source, Member):
        return open(source, "rb")
    with source.shard.open("rb") as file:
        file.seek(source.offset)
        return io.BytesIO(file.read(source.size))


@cache
def _formats() -> tuple[str, ...]:
    with suppress(ImportError):  # an extra, since its wheels are under the GPL
        from pillow_heif import register_heif_opener

        register_heif_opener()
        return *FORMATS, "HEIF"
    return FORMATS


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore a broken EXIF block
        return 1


def _is_sideways(image: Image.Image) -> bool:
    """A TIFF reports its upright size by itself."""
    return image.format != "TIFF" and _orientation(image) in SIDEWAYS


def _upright_size(image: Image.Image) -> tuple[int, int]:
    return (image.height, image.width) if _is_sideways(image) else image.size


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # this turns a TIFF upright, and clears its orientation
    turn = _UPRIGHT.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _upright_rgb(image: Image.Image) -> tuple[Image.Image, ImageCms.ImageCmsTransform | None]:
    """The picture, and the colour conversion that it still needs."""
    image = _upright(image)
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "CMYK" and (inks_to_srgb := _to_srgb(profile, "CMYK")):
        return inks_to_srgb.apply(image), None
    return image if image.mode == "RGB" else image.convert("RGB"), _to_srgb(profile, "RGB")


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is absent, sRGB already, or one that a viewer would ignore."""
    if not isinstance(profile, bytes):
        return None
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
