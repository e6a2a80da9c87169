"""An image as its file stores it, with any bands and depth, and how that becomes 8-bit levels."""

from collections.abc import Container
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from cmtmae_mm.data.depths import PEAKS, ValueRange, range_of_one, type_range
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import BY_FILE, ImageOptions

RGB_BANDS = (1, 2, 3)
MOST_BANDS_LAST = 16  # an axis of at most this length is taken for the bands
HUGE = 1e30  # floats of this size stand for no data

GDAL_NODATA = 42113  # the TIFF tag with the value that stands for no data
# The TIFF tags of a map: its pixel scale, tie points, transformation and keys, and GDAL's metadata.
GEO_TAGS = (33550, 33922, 34264, 34735, 42112)
MOST_BEND_IN_A_FADE = 0.6  # its second differences over its first ones; noise has 1.7


class WrongBands(UserError):
    """A file has other bands than those chosen."""


class Alpha(IntEnum):
    """Whether the last band is transparency, numbered as TIFF's extra samples are."""

    NONE = 0
    PREMULTIPLIED = 1
    PLAIN = 2


@dataclass(eq=False)
class Raster:
    """The values of an image that Pillow would misread or refuse, and what its file says of them.

    The methods take the image's `name` for their messages.
    """

    values: np.ndarray  # (height, width, bands), as stored
    alpha: Alpha = Alpha.NONE
    alpha_is_data: bool = False  # it is tagged as transparency, but looks like a measurement
    no_data: float = np.nan  # the value that marks a missing one
    has_data: np.ndarray | None = None  # (height, width, 1), where the file has such a mask
    is_inverted: bool = False  # the lowest value is white
    orientation: int = 1  # EXIF's
    colour_profile: bytes | None = None
    rendering: np.ndarray | None = None  # in 8 bits, where the file says how to show the values

    def __str__(self) -> str:
        return f"An array of shape {self.values.shape}"

    @classmethod
    def of_picture(cls, image: Image.Image) -> "Raster":
        """Returns the values of a picture that Pillow has opened and turned upright."""
        if not has_deep_mode(image) and image.mode not in ("L", "LA", "RGB", "RGBA"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        alpha = Alpha.PLAIN if image.mode.endswith("A") else Alpha.NONE
        return cls(np.atleast_3d(np.asarray(image)), alpha)

    @property
    def is_deep(self) -> bool:
        """Whether the values have more than 8 bits."""
        return self.values.itemsize > 1

    def picture(self, reading: ImageOptions, name: object) -> Image.Image:
        """Returns the `levels` of at most three bands, tagged with their orientation."""
        levels = self.levels(reading, name)[..., :3]
        image = Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0])
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        image.info["icc_profile"] = None if reading.bands else self.colour_profile
        return image

    def levels(self, reading: ImageOptions, name: object) -> np.ndarray:
        """Returns the chosen bands in 8 bits, not yet turned upright. Missing values are black."""
        if self.rendering is not None and not isinstance(reading.range, tuple):
            return Raster(self.rendering).levels(reading, name)
        values = self._chosen_bands(reading, name)
        black, white = self._range(reading, name)
        levels = _to_8_bits(values, black, white)
        if self.is_inverted:
            levels = 255 - levels
        levels = np.where(self._is_valid(values), levels, 0)
        if self._blends_alpha(reading):
            levels = self._over_white(levels)
        return levels.clip(0, 255).astype(np.uint8)

    def visible_values(self, reading: ImageOptions, name: object) -> np.ndarray:
        """Returns, in one row, the chosen bands' values that are neither missing nor clear."""
        values = self._chosen_bands(reading, name)
        is_visible = self._is_valid(values)
        if self._blends_alpha(reading):
            is_visible &= self.values[..., -1:] > 0
        return values[is_visible]

    def _chosen_bands(self, reading: ImageOptions, name: object) -> np.ndarray:
        bands = reading.bands
        if not bands:
            return self._grey_or_rgb(name)
        count = self.values.shape[2]
        if count == 1 and bands == RGB_BANDS:  # a grey image serves as RGB
            return self.values
        if max(bands) > count:
            raise WrongBands(
                f"Band {max(bands)} is wanted, but {name} has {count}. Give other --bands."
            )
        return self.values[..., [band - 1 for band in bands]]

    def _grey_or_rgb(self, name: object) -> np.ndarray:
        if self.alpha_is_data:
            raise data_tagged_as_alpha(name)
        colours = self.values[..., :-1] if self.alpha else self.values
        count = colours.shape[2]
        if count not in (1, 3):
            raise WrongBands(
                f"{name} has {count} bands. Choose with --bands R,G,B, or --bands all."
            )
        return colours

    def _range(self, reading: ImageOptions, name: object) -> ValueRange:
        if self.is_deep and isinstance(reading.range, tuple):
            return reading.range
        if self.is_deep and reading.range == BY_FILE:
            return range_of_one(self.visible_values(reading, name))
        return type_range(self.values.dtype)

    def _is_valid(self, values: np.ndarray) -> np.ndarray:
        is_valid = np.abs(values) < HUGE if values.itemsize > 2 else np.isfinite(values)
        # In 8 bits, the no-data value is an ordinary level too, as in saturated colours.
        if self.is_deep:
            is_valid &= values != self.no_data
            if self.has_data is not None:
                is_valid &= self.has_data
        return is_valid

    def _blends_alpha(self, reading: ImageOptions) -> bool:
        """Whether the last band is transparency. Once bands are chosen, it is one like the rest."""
        return self.alpha != Alpha.NONE and not reading.bands

    def _over_white(self, levels: np.ndarray) -> np.ndarray:
        alpha = self.values[..., -1:]
        opacity = _to_8_bits(alpha, 0, _opaque_value(alpha)) / np.float32(255)
        if self.alpha == Alpha.PLAIN:
            levels = levels * opacity
        return (levels + 255 * (1 - opacity)).round()


def has_deep_mode(image: Image.Image) -> bool:
    """Whether Pillow holds the picture as integers or floats of more than 8 bits."""
    return image.mode[0] in "IF"


def placeholder(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an array that takes no memory, to stand for values that are not decoded."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _to_8_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
    exact_type: Any = np.float32 if values.itemsize <= 2 else np.float64
    levels = (values.astype(exact_type) - black) * (255 / (white - black))
    return np.nan_to_num(levels, copy=False).round().clip(0, 255).astype(np.uint8)


# Telling transparency from a fourth band of data, which many programs tag as transparency.


def is_data(alpha: np.ndarray, tags: Container[int] = ()) -> bool:
    """Whether a (height, width) band cannot be transparency. `tags` are those of its TIFF.

    Transparency is clear or opaque but at its edges, or else it is a fade that someone drew.
    """
    is_clear = alpha == 0
    is_opaque = alpha == _opaque_value(alpha)
    is_partial = ~(is_clear | is_opaque)
    if is_partial.sum() <= is_opaque.sum():
        return False
    is_only_at_edges = 2 * _interior(is_partial).sum() <= (~is_clear).sum()
    if is_only_at_edges and is_partial.mean() <= 0.5:  # as in thin strokes
        return False
    if any(tag in tags for tag in GEO_TAGS):
        return True
    reaches_clear_or_opaque = not is_partial.all()
    is_fade = reaches_clear_or_opaque and _is_smooth(alpha)
    return not is_fade


def data_tagged_as_alpha(name: object) -> WrongBands:
    return WrongBands(
        f"{name} has 4 bands, and the fourth looks like data, such as near infrared.\n"
        "Choose with --bands R,G,B, or --bands all. If it is transparency, save the image as PNG."
    )


def _opaque_value(alpha: np.ndarray) -> float:
    """Returns the value that means opaque, which in 16 bits may also be 255, 4095 or 32767."""
    highest = alpha.max()
    if highest in PEAKS:
        return int(highest)
    _, white = type_range(alpha.dtype)
    return white


def _interior(area: np.ndarray) -> np.ndarray:
    """Returns the pixels of an area whose four neighbours lie in it too."""
    return area[1:-1, 1:-1] & area[:-2, 1:-1] & area[2:, 1:-1] & area[1:-1, :-2] & area[1:-1, 2:]


def _is_smooth(band: np.ndarray) -> bool:
    values = np.nan_to_num(band.astype(np.float32))
    slopes = _total_difference(values, order=1)
    bends = _total_difference(values, order=2)
    rounding = 0 if band.dtype.kind == "f" else np.count_nonzero(band)
    return bends <= MOST_BEND_IN_A_FADE * slopes + rounding


def _total_difference(values: np.ndarray, order: int) -> float:
    return sum(np.abs(np.diff(values, order, axis)).sum() for axis in (0, 1))
