"""What the values in a set of masks mean."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from cmtmae_mm.data.decode import DamagedImage, read_stored
from cmtmae_mm.data.labels.samples import IGNORED
from cmtmae_mm.errors import UserError

COLOUR = 1 << 24  # added to a packed colour, so that none equals a grey level
WHITE = 255
LEVEL_GAP = 16  # grey levels this far apart were chosen to be seen, and are no class numbers
FEW_LEVELS = 8
TWO_CLASSES = ["background", "foreground"]


class Scheme(NamedTuple):
    classes: list[str]
    numbers: dict[int, int]  # each stored value's class, or IGNORED
    note: str
    by_colour: bool = False  # a palette's colours count, and not its indices
    by_rank: bool = False  # the values that occur are the classes, in rising order

    def as_recorded(self) -> dict[str, Any]:
        return {
            "values": [*self.numbers],
            "numbers": [*self.numbers.values()],
            "by_colour": self.by_colour,
        }

    def read(self, path: Path) -> np.ndarray:
        values, places = np.unique(
            stored := _values(_open(path), self.by_colour), return_inverse=True
        )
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
        self.white_meets_others |= WHITE in counts and bool(counts.keys() - {0, WHITE})
        if path.suffix.lower() in (".jpg", ".jpeg"):
            self.lossy = path
        if _is_indexed(image) and not self.by_colour:
            palette = image.getpalette() or []
            for index in counts:
                colour = tuple(palette[3 * index : 3 * index + 3])
                self.palettes_differ |= self.palette.setdefault(index, colour) != colour
        return image.size

    def scheme(self) -> Scheme:
        values = sorted(self.pixels)
        if self.is_black_and_white():
            soft = ", and soft edges are cut at half" if set(values) - {0, 1, WHITE} else ""
            sides = {value: int(value >= (128 if soft else 1)) for value in values}
            note = f"Masks are black and white: 255 is the foreground, not 'ignore'{soft}."
            return Scheme(TWO_CLASSES, sides, note, self.by_colour, by_rank=True)
        self._refuse_blends(values)
        numbers = [value for value in values if value != WHITE]
        spread = len(values) > 1 and all(b - a >= LEVEL_GAP for a, b in pairwise(values))
        if values[-1] > WHITE or (spread and not self.palette):
            note = "Each colour or grey level in the masks is a class, and none is ignored."
            names = [f"#{v - COLOUR:06x}" if v >= COLOUR else str(v) for v in values]
            ranks = {value: rank for rank, value in enumerate(values)}
            return Scheme(names, ranks, note, self.by_colour, by_rank=True)
        if len(numbers) < 2:
            raise UserError(
                f"The masks, such as {self.first_in[values[0]]}, hold one class; two are needed."
            )
        names = TWO_CLASSES if numbers == [0, 1] else [str(n) for n in range(numbers[-1] + 1)]
        ignored = ", and 255 is ignored" if IGNORED in values else ""
        return Scheme(names, {v: v for v in values}, f"Masks hold class numbers{ignored}.")

    def indices_mislead(self) -> bool:
        """One colour has two numbers, or a number in one file and none in another."""
        return self.palettes_differ or bool(self.palette and max(self.pixels) >= COLOUR)

    def is_black_and_white(self) -> bool:
        values = sorted(self.pixels)
        if values[0] >= 128 or not 200 <= values[-1] <= WHITE:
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
        values = np.nan_to_num(np.asarray(image)).round().astype(np.int64)
        return np.where((values == 65535) | (values < 0), WHITE, values)
    if image.mode == "L" or (_is_indexed(image) and not by_colour):
        return np.asarray(image)
    over_black = Image.alpha_composite(
        Image.new("RGBA", image.size, "black"), image.convert("RGBA")
    )
    red, green, blue, _ = np.asarray(over_black, np.int32).transpose(2, 0, 1)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16 | green << 8 | blue))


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
