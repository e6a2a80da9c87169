"""Reads the values that mask files store, and surveys them over a whole set.

A value is one integer for each pixel: a grey level, a palette's index, a packed colour or NO_DATA.
"""

import copy
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

from cmtmae_mm.data.bands import GDAL_NODATA, HUGE
from cmtmae_mm.data.decode import DamagedImage, read_stored
from cmtmae_mm.errors import UserError

COLOUR_OFFSET = 1 << 24  # added to a packed colour, so that none equals a grey level
NO_DATA = -2  # stands for NaN and values such as -9999, which are never a class

MID_GREY = 128
NEARLY_WHITE = 200  # what smoothing leaves of a small white region, at least
WHITE = 255
LEVEL_GAP = 16  # grey levels this far apart were chosen to be seen, and are no class numbers
END_MARGIN = 3 * LEVEL_GAP  # greys this near to black or white may be an edge's tail, or noise
FEW_LEVELS = 8


class Survey:
    """Gathers the values of all masks, since no single one shows what they mean."""

    def __init__(self, by_colour: bool = False) -> None:
        self.by_colour = by_colour  # a palette's colours are the values, and not its indices

        # How many pixels have each value.
        self.pixels: Counter[int] = Counter()
        self.solid_pixels: Counter[int] = Counter()  # those that equal their four neighbours
        self.plateau_pixels: Counter[int] = Counter()  # those on no slope from dark to bright

        # The first file in which each value occurs.
        self.first_in: dict[int, Path] = {}
        self.no_data_in: dict[int, Path] = {}  # marked as no data
        self.data_in: dict[int, Path] = {}  # unmarked

        self.palette: dict[int, tuple[int, ...]] = {}  # the colour of each index that occurs
        self.palettes_differ = False
        self.white_meets_others = False  # one mask has 255, and a value other than 0 too
        self.jpeg: Path | None = None  # a mask that is stored with loss

    def add(self, path: Path) -> tuple[int, int]:
        """Adds a mask, and returns its width and height."""
        image = _open_mask(path)
        values = _values_of(image, self.by_colour)
        counts = _count(values)

        self.pixels.update(counts)
        self.solid_pixels.update(_count(_solid_values(values)))
        has_greys = any(0 < value < WHITE for value in counts)
        if has_greys and LEVEL_GAP <= max(counts) <= WHITE:
            self.plateau_pixels.update(_count(_plateau_values(values)))

        no_data = {NO_DATA, _tagged_no_data(path, image)}
        for value in counts:
            self.first_in.setdefault(value, path)
            if value in no_data:
                self.no_data_in.setdefault(value, path)
            else:
                self.data_in.setdefault(value, path)

        if WHITE in counts and counts.keys() - {0, WHITE}:
            self.white_meets_others = True
        if path.suffix.lower() in (".jpg", ".jpeg"):
            self.jpeg = path
        if _is_indexed(image) and not self.by_colour:
            self._add_palette(image.getpalette() or [], indices=counts)
        return image.size

    def _add_palette(self, palette: list[int], indices: Iterable[int]) -> None:
        for index in indices:
            colour = tuple(palette[3 * index : 3 * index + 3])
            if self.palette.setdefault(index, colour) != colour:
                self.palettes_differ = True

    def without(self, values: set[int]) -> "Survey":
        """Returns the survey as if the masks lacked these values."""
        rest = copy.copy(self)
        rest.pixels = self.pixels.copy()
        rest.no_data_in = self.no_data_in.copy()
        for value in values:
            rest.pixels.pop(value, None)
            rest.no_data_in.pop(value, None)
        return rest

    def colour_of(self, value: int) -> int:
        """Returns the colour that a value shows, which differs from it for a palette's index."""
        if not self.palette.get(value):
            return value
        red, green, blue = self.palette[value]
        return pack_colour(red, green, blue)

    def indices_mislead(self) -> bool:
        """Tells whether one index has two colours, or only some of the files have a palette."""
        if not self.palette:
            return False
        return self.palettes_differ or max(self.pixels) >= COLOUR_OFFSET

    def has_two_sides(self) -> bool:
        """Tells whether the masks are black and white, or one value amid no data other than 0."""
        data_values = self.pixels.keys() - self.no_data_in.keys()
        is_amid_no_data = len(data_values) == 1 and len(self.pixels) > 1 and 0 not in self.pixels
        return is_amid_no_data or self.is_black_and_white()

    def is_black_and_white(self) -> bool:
        """Tells whether the masks have a dark and a bright class, and any greys are soft edges."""
        values = sorted(self.pixels)
        darkest, brightest = values[0], values[-1]
        if not (0 <= darkest < MID_GREY and NEARLY_WHITE <= brightest <= WHITE):
            return False
        greys = [value for value in values if value not in (0, WHITE)]
        if greys in ([], [1]):  # some files may have 0 and 1, and the others 0 and 255
            return darkest == 0 and not self.white_meets_others
        if self.palette or len(values) == 2 or self._has_thin_class(greys):
            return False

        if self.jpeg:  # its noise may be solid, but stays near black and white
            greys = [value for value in greys if LEVEL_GAP < value < WHITE - LEVEL_GAP]
        elif greys[-1] < LEVEL_GAP:  # they are class numbers
            return False
        return _total(self.solid_pixels, greys) <= _total(self.pixels, greys) / 2

    def _has_thin_class(self, greys: list[int]) -> bool:
        """Tells a class such as a crack, which keeps to one grey, from an edge, which has all."""
        if len(greys) == 1 and not self.jpeg:
            return True
        if self.jpeg or len(greys) > FEW_LEVELS:
            greys = [value for value in greys if END_MARGIN < value < WHITE - END_MARGIN]

        largest_plateau = 0
        for grey in greys:
            similar = [value for value in greys if abs(value - grey) <= LEVEL_GAP]
            largest_plateau = max(largest_plateau, _total(self.plateau_pixels, similar))

        bright = [value for value in self.pixels if value > WHITE - END_MARGIN]
        is_jpeg_noise = self.jpeg and largest_plateau < _total(self.pixels, bright) / 200
        return not is_jpeg_noise and largest_plateau > _total(self.pixels, greys) / 3


def _total(counts: Counter[int], values: list[int]) -> int:
    return sum(counts[value] for value in values)


def _count(values: np.ndarray) -> dict[int, int]:
    """Returns how often each value occurs, in rising order of the values."""
    if values.dtype == np.uint8:  # far quicker than sorting
        counts = np.bincount(values.ravel())
        return {value: int(count) for value, count in enumerate(counts) if count}
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _solid_values(values: np.ndarray) -> np.ndarray:
    """Returns the values of the pixels that equal their four neighbours."""
    inner = values[1:-1, 1:-1]
    neighbours = (values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:])
    return inner[np.all([inner == neighbour for neighbour in neighbours], axis=0)]


def _plateau_values(values: np.ndarray) -> np.ndarray:
    """Returns the values of the pixels that lack a clearly darker or clearly brighter neighbour."""
    grey = values.astype(np.uint8)
    square = np.ones((3, 3), np.uint8)
    drop = grey - cv2.erode(grey, square)
    rise = cv2.dilate(grey, square) - grey
    return values[np.minimum(drop, rise) < LEVEL_GAP]


def _tagged_no_data(path: Path, image: Image.Image) -> int | None:
    """Returns the value that a GeoTIFF's tag marks as no data."""
    try:
        with tifffile.TiffFile(path) as tiff:
            tag = str(tiff.pages.first.tags.valueof(GDAL_NODATA))
        marked = float(tag.replace(",", "."))
    except ValueError:  # it is no TIFF, or has no such tag
        return None
    if image.mode == "L" and -128 <= marked < 0:  # Pillow reads signed bytes as unsigned
        marked += 256
    return int(_deep_values(np.array(marked)))


def stored_values(path: Path, by_colour: bool) -> np.ndarray:
    """Returns each pixel's value. With `by_colour`, a palette's colours replace its indices."""
    return _values_of(_open_mask(path), by_colour)


def _open_mask(path: Path) -> Image.Image:
    try:
        return read_stored(path)
    except DamagedImage as error:  # a damaged photo may be skipped, but not a label
        raise UserError(str(error)) from None


def _values_of(image: Image.Image, by_colour: bool) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return _deep_values(np.asarray(image))
    if image.mode == "L" or (_is_indexed(image) and not by_colour):
        return np.asarray(image)
    black = Image.new("RGBA", image.size, "black")
    over_black = Image.alpha_composite(black, image.convert("RGBA"))
    return _pack_colours(np.asarray(over_black, np.int32)[..., :3])


def _deep_values(stored: np.ndarray) -> np.ndarray:
    """Rounds numbers of more than 8 bits. -1 and 65535 have all bits set, and so stand for 255."""
    is_data = (stored > -1.5) & (stored < HUGE)
    values = np.where(is_data, stored, NO_DATA).round().astype(np.int64)
    return np.where((values == 65535) | (values == -1), WHITE, values)


def _is_indexed(image: Image.Image) -> bool:
    """Tells whether an image has a palette of colours. A grey one only stores grey levels."""
    if image.mode != "P":
        return False
    palette = image.getpalette() or []
    is_grey = palette[0::3] == palette[1::3] == palette[2::3]
    return not is_grey


def pack_colour(red: int, green: int, blue: int) -> int:
    return int(_pack_colours(np.array([red, green, blue])))


def _pack_colours(colours: np.ndarray) -> np.ndarray:
    """Returns one value for each RGB colour along the last axis. That of a grey is its level."""
    red, green, blue = np.moveaxis(colours, -1, 0)
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, COLOUR_OFFSET + (red << 16 | green << 8 | blue))


def value_name(value: int) -> str:
    """Returns what messages and unnamed classes call a value."""
    if value == NO_DATA:
        return "NaN or below 0"
    if value >= COLOUR_OFFSET:
        return f"#{value - COLOUR_OFFSET:06x}"
    return str(value)
