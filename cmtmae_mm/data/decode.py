"""From a file to the RGB picture that a viewer shows."""

import io
import math
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from torch import Tensor

from cmtmae_mm.errors import UserError, first_line

MAX_PIXELS = 420_000_000  # the largest multi-shot cameras write 400 million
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


def read_image(path: Path) -> Image.Image:
    with _opened(path) as image:
        picture, to_srgb = _upright_rgb(image)
        return to_srgb.apply(picture) if to_srgb else picture


def read_stored(path: Path) -> Image.Image:
    """Upright, but with the values that the file holds, as a mask needs."""
    with _opened(path) as image:
        return _upright(image).copy()


def measure(path: Path, decode: bool = True) -> tuple[int, int, bool]:
    """The upright width and height, and whether EXIF turns it. Decoding also finds a cut file."""
    with _opened(path) as image:
        size, turned = _upright_size(image), _orientation(image) in _UPRIGHT
        if decode:
            image.draft(None, (1, 1))
            image.load()
        return *size, turned


def read_crop(
    path: Path | Image.Image, size: tuple[int, int], choose_box: Callable[[int, int], Box]
) -> Tensor:
    """The box chosen for the picture's width and height, as uint8 (height, width, 3) of `size`."""
    with _opened(path) as image:
        width, height = _upright_size(image)
        sideways = _is_sideways(image)
        left, top, right, bottom = choose_box(width, height)
        needed = math.ceil(size[1] / (right - left)), math.ceil(size[0] / (bottom - top))
        image.draft(None, needed[::-1] if sideways else needed)  # JPEG decodes at 1/2, 1/4 or 1/8
        picture, to_srgb = _upright_rgb(image)
        x, y = int(left * picture.width), int(top * picture.height)
        far = max(x + 1, round(right * picture.width)), max(y + 1, round(bottom * picture.height))
        pixels = torch.from_numpy(np.array(picture.crop((x, y, *far))))
    # torch's uint8 kernel is Pillow's filter, vectorised.
    pixels = F.interpolate(pixels[None].permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
    pixels = pixels[0].permute(1, 2, 0)
    if to_srgb:  # last, since it costs more for each pixel than decoding does
        return torch.from_numpy(np.array(to_srgb.apply(Image.fromarray(pixels.numpy()))))
    return pixels


@contextmanager
def _opened(path: Path | Image.Image) -> Iterator[Image.Image]:
    if isinstance(path, Image.Image):
        yield path.copy()
        return
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
    try:  # Pillow warns above its limit, and refuses above twice that
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=FORMATS) as image:
                yield image
    except Image.DecompressionBombError:
        raise DamagedImage(f"{path} has more than {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        cause = "is not a picture in a known format" if path.stat().st_size else "is empty"
        raise DamagedImage(f"{path} {cause}.") from None
    except Exception as error:  # decoders raise all kinds on damaged data
        cause = getattr(error, "strerror", None) or first_line(error)
        raise DamagedImage(f"{path} cannot be read: {cause}.") from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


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
    if image.mode[0] in "IF":
        peak = 1 if image.mode == "F" else 65535
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 / peak)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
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
