"""Has Pillow open a picture as a viewer does: however large, upright, over white and in sRGB."""

import io
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from typing import NamedTuple

from PIL import ExifTags, Image, ImageCms, PngImagePlugin

MAX_PIXELS = 420_000_000  # the largest multi-shot cameras write 400 million
MAX_PNG_TEXT = 64 * 2**20  # bytes of text or of a colour profile
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")

# By EXIF orientation. Pillow's `exif_transpose` also rewrites the tags, which fails on odd ones.
TURNS_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap width and height

_limits_lock = threading.Lock()
_limits_users = 0
_programs_limits = ExitStack()  # closing it gives them back


# Formats and limits.


@cache
def photo_formats() -> tuple[str, ...]:
    """Returns the formats in which Pillow may open a photo."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:  # it is an extra, since its wheels are under the GPL
        return PILLOW_FORMATS
    register_heif_opener()
    return (*PILLOW_FORMATS, "HEIF")


@contextmanager
def raised_limits() -> Iterator[None]:
    """Raises Pillow's limits and silences its warnings.

    Both are global, so the first thread to enter sets them, and the last to leave restores them.
    """
    global _limits_users
    with _limits_lock:
        if _limits_users == 0:
            _programs_limits.enter_context(_our_limits())
        _limits_users += 1
    try:
        yield
    finally:
        with _limits_lock:
            _limits_users -= 1
            if _limits_users == 0:
                _programs_limits.close()


@contextmanager
def _our_limits() -> Iterator[None]:
    earlier_pixels = Image.MAX_IMAGE_PIXELS
    earlier_text = PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns above it, and refuses above twice that
    PngImagePlugin.MAX_TEXT_CHUNK = MAX_PNG_TEXT
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = earlier_pixels
        PngImagePlugin.MAX_TEXT_CHUNK = earlier_text


# Orientation.


def upright(image: Image.Image) -> Image.Image:
    """Decodes the picture, and turns it as its EXIF orientation says."""
    image.load()  # this turns a TIFF upright, and clears its orientation
    turn = TURNS_TO_UPRIGHT.get(orientation_of(image))
    return image if turn is None else image.transpose(turn)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Returns the width and height that `upright` will give, without decoding."""
    return (image.height, image.width) if is_sideways(image) else image.size


def is_sideways(image: Image.Image) -> bool:
    """Whether `image.size` has width and height swapped, which a TIFF's never has."""
    return image.format != "TIFF" and orientation_of(image) in SIDEWAYS


def orientation_of(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers ignore a broken EXIF block
        return 1


# Colours.


class RgbPicture(NamedTuple):
    """An RGB picture, and the conversion to sRGB that it still needs, if any."""

    picture: Image.Image
    to_srgb: ImageCms.ImageCmsTransform | None


def upright_rgb(image: Image.Image) -> RgbPicture:
    """Decodes the picture to upright RGB, with any transparency over white."""
    image = upright(image)
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    elif image.mode == "CMYK":
        inks_to_srgb = _conversion_to_srgb(profile, "CMYK")
        if inks_to_srgb:
            return RgbPicture(inks_to_srgb.apply(image), to_srgb=None)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return RgbPicture(image, _conversion_to_srgb(profile, "RGB"))


@lru_cache(maxsize=32)
def _conversion_to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None where the profile is absent, sRGB already, or one that a viewer would ignore."""
    if not isinstance(profile, bytes):
        return None
    try:
        parsed = ImageCms.getOpenProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(parsed):
            return None
        return ImageCms.buildTransform(parsed, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
