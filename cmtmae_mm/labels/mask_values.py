"""What the values in a set of masks mean."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import cv2
import numpy as np
import tifffile
from PIL import Image

from cmtmae_mm.data.bands import GDAL_NODATA, HUGE
from cmtmae_mm.data.decode import DamagedImage, read_stored
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.samples import IGNORED

COLOUR = 1 << 24  # added to a packed colour, so that none equals a grey level
WHITE = 255
NO_DATA = -2  # stands for NaN and values such as -9999, which are never a class
LEVEL_GAP = 16  # grey levels this far apart were chosen to be seen, and are no class numbers
FEW_LEVELS = 8
TWO_CLASSES = ["background", "foreground"]


class Scheme(NamedTuple):
    classes: list[str]
    numbers: dict[int, int]  # each stored value's class, or IGNORED
    note: str
    by_colour: bool = False  # a palette's colours count, and not its indices
    by_rank: bool = False  # the values that occur are the classes, in rising order
    codes: Sequence[int] | None = None  # each class's value in predicted masks, if not its number
    are_objects: bool = False  # any value but 0 is an object of the one class
    further: Mapping[Path, Sequence[Path]] = MappingProxyType({})  # a photo's other masks

    def as_recorded(self) -> dict[str, Any]:
        numbers = {0: 0, 1: 1} if self.are_objects else self.numbers
        record = {"values": [*numbers], "numbers": [*numbers.values()], "by_colour": self.by_colour}
        optional = {"codes": self.codes, "are_objects": self.are_objects}
        return record | {key: value for key, value in optional.items() if value}

    def ignoring(self, no_data: set[int]) -> "Scheme":
        if not no_data:
            return self
        numbers = self.numbers | dict.fromkeys(sorted(no_data), IGNORED)
        values = " and ".join(map(value_name, sorted(no_data)))
        return self._replace(numbers=numbers, note=f"{self.note} No data is ignored: {values}.")

    def read(self, path: Path) -> np.ndarray:
        """The class numbers of a photo, from its first mask. A later mask's classes cover those."""
        mask = self._numbers_in(path)
        for later in map(self._numbers_in, self.further.get(path, ())):
            covers = (later != 0) & ((later != IGNORED) | (mask == 0))
            mask[covers] = later[covers]
        return mask

    def _numbers_in(self, path: Path) -> np.ndarray:
        stored = stored_values(path, self.by_colour)
        values, places = np.unique(stored, return_inverse=True)
        table = np.array([self.numbers[value] for value in values.tolist()], np.uint8)
        return table[places].reshape(stored.shape)


class Survey:
    """Gathers the values of all masks, since no single one shows what they mean."""

    def __init__(self, by_colour: bool = False) -> None:
        self.by_colour = by_colour
        self.pixels: Counter[int] = Counter()
        self.solid: Counter[int] = Counter()  # those that equal their four neighbours
        self.level: Counter[int] = Counter()  # those that are on no slope from dark to bright
        self.first_in: dict[int, Path] = {}
        self.no_data_in: dict[int, Path] = {}  # the values that a file marks as no data
        self.data_in: dict[int, Path] = {}  # those that a file holds unmarked
        self.palette: dict[int, tuple[int, ...]] = {}
        self.palettes_differ = self.white_meets_others = False
        self.lossy: Path | None = None

    def add(self, path: Path) -> tuple[int, int]:
        """Returns the mask's width and height."""
        image = _open(path)
        values = _values(image, self.by_colour)
        inner = values[1:-1, 1:-1]
        around = values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:]
        counts = _counts(values)
        self.pixels.update(counts)
        self.solid.update(_counts(inner[np.all([inner == other for other in around], 0)]))
        if any(0 < value < WHITE for value in counts) and LEVEL_GAP <= max(counts) <= WHITE:
            self.level.update(_counts(values[~_on_slopes(values)]))
        self.first_in = dict.fromkeys(counts, path) | self.first_in
        marked = {NO_DATA, _marked_value(path, image)}
        for value in counts:
            (self.no_data_in if value in marked else self.data_in).setdefault(value, path)
        self.white_meets_others |= WHITE in counts and bool(counts.keys() - {0, WHITE})
        if path.suffix.lower() in (".jpg", ".jpeg"):
            self.lossy = path
        if _is_indexed(image) and not self.by_colour:
            palette = image.getpalette() or []
            for index in counts:
                colour = tuple(palette[3 * index : 3 * index + 3])
                self.palettes_differ |= self.palette.setdefault(index, colour) != colour
        return image.size

    def without(self, values: set[int]) -> "Survey":
        """As if the masks lacked these values."""
        rest = copy.copy(self)
        rest.pixels = Counter({v: count for v, count in self.pixels.items() if v not in values})
        rest.no_data_in = {v: path for v, path in self.no_data_in.items() if v not in values}
        return rest

    def scheme(self, numbered: int = 0, lacks_zero: bool = False) -> Scheme:
        """What the values mean by themselves.

        Those below `numbered` are class numbers, however few occur. `lacks_zero` says that 0 is
        known to be no class.
        """
        values = sorted(self.pixels)
        if self.is_black_and_white():
            soft = ", and soft edges are cut at half" if set(values) - {0, 1, WHITE} else ""
            sides = {value: int(value >= (128 if soft else 1)) for value in values}
            note = f"Masks are black and white: 255 is the foreground, not 'ignore'{soft}."
            return Scheme(TWO_CLASSES, sides, note, self.by_colour, by_rank=True)
        if self.has_two_sides():
            sides = {value: int(value not in self.no_data_in) for value in values}
            note = "Masks have one class, so what they mark as no data is the background."
            return Scheme(TWO_CLASSES, sides, note, self.by_colour, by_rank=True)
        self._refuse_blends(values)
        spread = len(values) > 1 and all(b - a >= LEVEL_GAP for a, b in pairwise(values))
        if values[-1] > WHITE or (spread and not self.palette):
            note = "Each colour or grey level in the masks is a class, and none is ignored."
            ranks = {value: rank for rank, value in enumerate(values)}
            return Scheme(list(map(value_name, values)), ranks, note, self.by_colour, by_rank=True)
        return self._numbers_or_codes(numbered, lacks_zero)

    def _numbers_or_codes(self, numbered: int, lacks_zero: bool) -> Scheme:
        """Class numbers count from 0 or 1, with few gaps. Other values are codes."""
        values = sorted(self.pixels)
        used = [value for value in values if value not in (NO_DATA, IGNORED)]
        if len(used) < 2:
            raise UserError(
                f"The masks, such as {self.first_in[values[0]]}, hold one class; two are needed."
            )
        ignored = ", and 255 is ignored" if IGNORED in values else ""
        span = used[-1] + 1
        from_zero = used[0] == 0 and 2 * len(used) >= span
        from_one = used[0] == 1 and len(used) == used[-1] and not lacks_zero
        numbers = dict.fromkeys(values, IGNORED)
        if from_zero or from_one or span <= numbered:
            names = TWO_CLASSES if used == [0, 1] else list(map(str, range(span)))
            numbers |= {value: value for value in used}
            return Scheme(names, numbers, f"Masks hold class numbers{ignored}.", self.by_colour)
        numbers |= {value: rank for rank, value in enumerate(used)}
        note = f"Each code in the masks is a class{ignored}. Predicted masks hold the same codes."
        return Scheme(list(map(str, used)), numbers, note, self.by_colour, codes=used)

    def colour_of(self, value: int) -> int:
        """The colour that a value shows, which differs from it for a palette's index."""
        return colour_value(*self.palette[value]) if self.palette.get(value) else value

    def has_two_sides(self) -> bool:
        """Whether the masks are black and white, or one value amid no data other than 0."""
        data = self.pixels.keys() - self.no_data_in.keys()
        amid_no_data = len(data) == 1 and len(self.pixels) > 1 and 0 not in self.pixels
        return amid_no_data or self.is_black_and_white()

    def indices_mislead(self) -> bool:
        """One colour has two numbers, or a number in one file and none in another."""
        return self.palettes_differ or bool(self.palette and max(self.pixels) >= COLOUR)

    def is_black_and_white(self) -> bool:
        values = sorted(self.pixels)
        if not 0 <= values[0] < 128 or not 200 <= values[-1] <= WHITE:
            return False
        between = [value for value in values if value not in (0, WHITE)]
        if between in ([], [1]):  # or some files have 0 and 1, and the others 0 and 255
            return values[0] == 0 and not self.white_meets_others
        if self.palette or len(values) == 2 or self._has_thin_class(between):
            return False
        if self.lossy:  # its noise may be flat, but stays near black and white
            between = [value for value in between if LEVEL_GAP < value < WHITE - LEVEL_GAP]
        elif between[-1] < LEVEL_GAP:
            return False
        return 2 * sum(self.solid[v] for v in between) <= sum(self.pixels[v] for v in between)

    def _has_thin_class(self, between: list[int]) -> bool:
        """A soft edge leads from dark to bright through all greys. A crack keeps to one."""
        if len(between) == 1 and not self.lossy:
            return True
        greys = [value for value in between if 3 * LEVEL_GAP < value < WHITE - 3 * LEVEL_GAP]
        if len(between) <= FEW_LEVELS and not self.lossy:
            greys = between
        bands = ([v for v in greys if abs(v - grey) <= LEVEL_GAP] for grey in greys)
        flat = max((sum(self.level[v] for v in band) for band in bands), default=0)
        bright = sum(count for value, count in self.pixels.items() if value > WHITE - 3 * LEVEL_GAP)
        is_noise = self.lossy and flat < bright / 200
        return not is_noise and flat > sum(self.pixels[v] for v in greys) / 3

    def _refuse_blends(self, values: list[int]) -> None:
        thin = [value for value in values if not self.solid[value]]
        blended = not self.palette and len(thin) > max(4, len(values) / 2) and values[-1] > 64
        if self.lossy or blended or len(values) > IGNORED + (IGNORED in values):
            raise UserError(
                f"{self.lossy or self.first_in[(thin or values)[-1]]} has values that are no "
                f"classes: the masks have {len(values):,} in all. Unless they are black and white, "
                "save them as PNG without smoothing, with at most 255 classes."
            )


def stored_values(path: Path, by_colour: bool) -> np.ndarray:
    return _values(_open(path), by_colour)


def colour_value(red: int, green: int, blue: int) -> int:
    return int(_colour_values(*np.array([red, green, blue])))


def _colour_values(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """One number for each colour. That of a grey is its level."""
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, COLOUR + (red << 16 | green << 8 | blue))


def value_name(value: int) -> str:
    if value == NO_DATA:
        return "NaN or below 0"
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def _marked_value(path: Path, image: Image.Image) -> int | None:
    """The value that a GeoTIFF's tag marks as no data."""
    try:
        with tifffile.TiffFile(path) as tiff:
            marked = float(str(tiff.pages.first.tags.valueof(GDAL_NODATA)).replace(",", "."))
    except ValueError:  # it is no TIFF, or has no such tag
        return None
    if image.mode == "L" and -128 <= marked < 0:  # Pillow reads signed bytes as unsigned
        marked += 256
    return int(_whole_numbers(np.array(marked)))


def _whole_numbers(stored: np.ndarray) -> np.ndarray:
    """-1 and 65535 have all their bits set, and so stand for 255."""
    values = np.where((stored > -1.5) & (stored < HUGE), stored, NO_DATA).round().astype(np.int64)
    return np.where((values == 65535) | (values == -1), WHITE, values)


def _open(path: Path) -> Image.Image:
    try:
        return read_stored(path)
    except DamagedImage as error:  # a photo may be skipped, but a label not
        raise UserError(str(error)) from None


def _is_indexed(image: Image.Image) -> bool:
    """A grey palette is only a compact way to store grey levels."""
    palette = image.getpalette() if image.mode == "P" else None
    return bool(palette and not palette[0::3] == palette[1::3] == palette[2::3])


def _values(image: Image.Image, by_colour: bool) -> np.ndarray:
    if image.mode[0] in "IF":
        return _whole_numbers(np.asarray(image))
    if image.mode == "L" or (_is_indexed(image) and not by_colour):
        return np.asarray(image)
    over_black = Image.alpha_composite(
        Image.new("RGBA", image.size, "black"), image.convert("RGBA")
    )
    red, green, blue, _ = np.asarray(over_black, np.int32).transpose(2, 0, 1)
    return _colour_values(red, green, blue)


def _on_slopes(values: np.ndarray) -> np.ndarray:
    """Where there is both a clearly darker and a clearly brighter neighbour."""
    grey, square = values.astype(np.uint8), np.ones((3, 3), np.uint8)
    return np.minimum(grey - cv2.erode(grey, square), cv2.dilate(grey, square) - grey) >= LEVEL_GAP


def _counts(values: np.ndarray) -> dict[int, int]:
    if values.dtype == np.uint8:  # far quicker than sorting
        return {value: int(n) for value, n in enumerate(np.bincount(values.ravel())) if n}
    return dict(
        zip(*(part.tolist() for part in np.unique(values, return_counts=True)), strict=True)
    )
