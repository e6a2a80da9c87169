"""Tells transparency from a fourth band of data, which GDAL and tifffile tag as alpha too."""

from collections.abc import Container

import numpy as np

from cmtmae_mm.data.depths import PEAKS, type_range

# A map's pixel scale, tie points, transformation and keys, and GDAL's metadata.
GEO_TAGS = (33550, 33922, 34264, 34735, 42112)
SMOOTH = 0.6  # a fade's second differences over its first ones, at most; noise has 1.7


def opaque_value(alpha: np.ndarray) -> float:
    """A deep band may be opaque at 255, 4095 or 32767."""
    return int(alpha.max()) if alpha.max() in PEAKS else type_range(alpha.dtype)[1]


def is_data(alpha: np.ndarray, tags: Container[int] = ()) -> bool:
    """Whether a (height, width) band cannot be transparency. `tags` are those of its TIFF.

    Transparency is clear or opaque but at its edges, or else it is a fade that someone drew.
    """
    is_clear, is_opaque = alpha == 0, alpha == opaque_value(alpha)
    is_partial = ~(is_clear | is_opaque)
    if is_partial.sum() <= is_opaque.sum():
        return False
    is_only_at_edges = 2 * _inner(is_partial).sum() <= (~is_clear).sum()
    if is_only_at_edges and is_partial.mean() <= 0.5:  # as in thin strokes
        return False
    is_map = any(tag in tags for tag in GEO_TAGS)
    reaches_an_end = not is_partial.all()
    return is_map or not (reaches_an_end and _is_smooth(alpha))


def _inner(area: np.ndarray) -> np.ndarray:
    """The pixels of an area whose four neighbours lie in it too."""
    return area[1:-1, 1:-1] & area[:-2, 1:-1] & area[2:, 1:-1] & area[1:-1, :-2] & area[1:-1, 2:]


def _is_smooth(band: np.ndarray) -> bool:
    values = np.nan_to_num(band.astype(np.float32))
    slopes, bends = (
        sum(np.abs(np.diff(values, order, axis)).sum() for axis in (0, 1)) for order in (1, 2)
    )
    rounding = 0 if band.dtype.kind == "f" else np.count_nonzero(band)
    return bends <= SMOOTH * slopes + rounding
