"""The options that say how a photo becomes a network's input. They travel as one value."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from cmtmae_mm.errors import UserError, check_choice

FITS = ("crop", "whole", "tiles")
ALL_BANDS = "all"
BY_TYPE = "type"  # whole numbers run from 0 to 65535, and floats from 0 to 1
BY_FILE = "file"  # each file has the range that its own values suggest
NO_TILES = "off"
SMALLEST_TILE = 32

# As the public functions take them.
BandsOption = Sequence[int] | str | None
RangeOption = Sequence[float] | None
TileOption = int | Sequence[int] | str | None


@dataclass(frozen=True)
class ImageOptions:
    """How files become a network's input. None leaves the choice to the files."""

    bands: Any = None  # a tuple, counted from 1, or ALL_BANDS until a file has been seen
    range: Any = None  # of files deeper than 8 bits: a tuple of low and high, BY_TYPE or BY_FILE
    fit: str | None = None  # an encoder's
    tile: Any = None  # a fine-tuned model's: a height and width in the photo's pixels, or NO_TILES

    def __post_init__(self) -> None:
        object.__setattr__(self, "bands", _checked_bands(self.bands))
        object.__setattr__(self, "range", _checked_range(self.range))
        object.__setattr__(self, "tile", _checked_tile(self.tile))
        if self.fit is not None:
            check_choice("--fit", self.fit, FITS)

    @classmethod
    def of(cls, options: dict[str, Any]) -> "ImageOptions":
        """Picks its own out of a command's options or a stored record."""
        return cls(**{field.name: options.get(field.name) for field in fields(cls)})

    def as_stored(self) -> dict[str, Any]:
        """Returns the form that encoders and listings hold. Only a model's task has tiles."""
        return {"bands": self.bands, "range": self.range, "fit": self.fit}

    @property
    def channels(self) -> int:
        """Up to three bands make an RGB picture."""
        return max(3, len(self.bands)) if isinstance(self.bands, tuple) else 3

    @property
    def tile_size(self) -> tuple[int, int] | None:
        return None if self.tile == NO_TILES else self.tile

    def overridden(self, given: "ImageOptions") -> "ImageOptions":
        """Returns these options, with those that `given` sets in their place."""
        changes = {name: value for name, value in asdict(given).items() if value is not None}
        return replace(self, **changes)


def lists_as_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_tuple(value) for name, value in values.items()}


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _checked_bands(bands: Any) -> Any:
    bands = _as_tuple(bands)
    if bands in (None, ALL_BANDS):
        return bands
    if not isinstance(bands, tuple) or min(bands, default=0) < 1:
        raise UserError(f"--bands is {bands}; give `all`, or bands counted from 1.")
    if len(bands) == 2:  # as RGB, which every start takes
        return (*bands, bands[1])
    return bands


def _checked_range(limits: Any) -> Any:
    limits = _as_tuple(limits)
    if limits in (None, BY_TYPE, BY_FILE):
        return limits
    is_pair = isinstance(limits, tuple) and len(limits) == 2
    if not (is_pair and -math.inf < limits[0] < limits[1] < math.inf):
        raise UserError(f"--range is {limits}; give LOW:HIGH, with LOW below HIGH.")
    return limits


def _checked_tile(tile: Any) -> Any:
    if tile is None or tile == NO_TILES:
        return tile
    sides = (tile, tile) if isinstance(tile, int) else tuple(tile)
    are_large_enough = all(isinstance(side, int) and side >= SMALLEST_TILE for side in sides)
    if len(sides) != 2 or not are_large_enough:
        raise UserError(f"--tile is {tile}; give `off`, or sides of {SMALLEST_TILE} px or more.")
    return sides
