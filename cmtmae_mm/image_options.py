"""The options that say how a photo becomes a network's input. They travel as one value."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from cmtmae_mm.errors import UserError, check_choice

FITS = ("crop", "whole", "tiles")


BY_TYPE = "type"  # whole numbers run from 0 to 65535, and floats from 0 to 1


BY_FILE = "file"  # each file has the range that its own values suggest


ALL_BANDS = "all"


@dataclass(frozen=True)
class ImageOptions:
    """How files become an encoder's input. None leaves the choice to the files."""

    bands: Any = None  # a tuple, counted from 1, or ALL_BANDS until a file has been seen
    range: tuple[float, float] | str | None = None  # of files deeper than 8 bits, or BY_TYPE
    fit: str | None = None

    def __post_init__(self) -> None:
        is_listed = isinstance(self.bands, tuple) and min(self.bands, default=0) >= 1
        if self.bands not in (None, ALL_BANDS) and not is_listed:
            raise UserError(f"--bands is {self.bands}; give `all`, or bands counted from 1.")
        if is_listed and len(self.bands) == 2:  # as RGB, which every start takes
            object.__setattr__(self, "bands", (*self.bands, self.bands[1]))
        if self.range not in (None, BY_TYPE, BY_FILE) and not _is_range(self.range):
            raise UserError(f"--range is {self.range}; give LOW:HIGH, with LOW below HIGH.")
        if self.fit is not None:
            check_choice("--fit", self.fit, FITS)

    @classmethod
    def of(cls, options: dict[str, Any]) -> "ImageOptions":
        return cls(
            **lists_as_tuples({name: options.get(name) for name in ("bands", "range", "fit")})
        )

    @property
    def channels(self) -> int:
        """Up to three bands make an RGB picture."""
        return max(3, len(self.bands)) if isinstance(self.bands, tuple) else 3

    def overridden(self, given: "ImageOptions") -> "ImageOptions":
        return replace(self, **{k: v for k, v in asdict(given).items() if v is not None})


def _is_range(pair: Any) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and -math.inf < pair[0] < pair[1] < math.inf


def lists_as_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
