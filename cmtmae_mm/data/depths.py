"""Which values of an image deeper than 8 bits stand for black and for white."""

import numpy as np

Range = tuple[float, float]
PEAKS = [2**bits - 1 for bits in range(8, 17)]
CAMERA_PEAKS = [1, *PEAKS[::2]]  # of shares, and of 8, 10, 12, 14 and 16 bits
QUANTILES = [0.001, 0.999]
VALUES_KEPT = 2**16  # of each image
LEAST_CONTRAST = 1 / 8  # the share of a usual range that one image must span to be read in it
WIDENING = 257  # the factor from 8 bits to 16


def type_range(kind: np.dtype) -> Range:
    if kind == np.int8:
        return -128, 127
    return 0, 1 if kind.kind in "fb" else 255 if kind.itemsize == 1 else 65535


def range_of_one(values: np.ndarray) -> Range:
    """The range of a single image: the fewest bits that hold its values, or else their spread."""
    if not values.size or (values.dtype.kind != "f" and not (values % WIDENING).any()):
        return type_range(values.dtype)
    low, high = _spread([thinned(values)])
    peak = next((peak for peak in CAMERA_PEAKS if high <= peak), None)
    if peak and low >= 0 and (high == low or high - low >= LEAST_CONTRAST * peak):
        return 0, peak
    return (low, high) if high > low else (low, low + 1)


def range_of_all(images: list[np.ndarray]) -> Range:
    """The range of `thinned` images. If they fill half of a usual one, they get all of it."""
    low, high = _spread(images)
    for peak in (1, *PEAKS):
        if low >= 0 and high <= peak and (high - low >= peak / 2 or high == low):
            return 0, peak
    return (low, high) if high > low else (low, low + 1)


def thinned(values: np.ndarray) -> np.ndarray:
    """Some of an image's values, followed by its two extremes."""
    kept = values
    if len(values) > VALUES_KEPT:  # even steps could meet only one band or column
        kept = np.random.default_rng(0).choice(values, VALUES_KEPT)
    return np.append(kept, [values.min(), values.max()]).astype(np.float64)


def _spread(images: list[np.ndarray]) -> Range:
    """The lowest and the highest value of `thinned` images, without hot pixels."""
    least = float(min(image[-2] for image in images))
    most = float(max(image[-1] for image in images))
    values = _without_fill(np.concatenate([image[:-2] for image in images]))
    low, high = np.quantile(values, QUANTILES, method="nearest").tolist()
    has_outliers = high > low and most - least > 2 * (high - low)
    return (low, high) if has_outliers else (least, most)


def _without_fill(values: np.ndarray) -> np.ndarray:
    """A scene's margin is often 0 or -9999 without a tag: one value, far below most others."""
    fill = values.min()
    rest = values[values > fill]
    if 2 * len(rest) < len(values):
        return values
    low, high = np.quantile(rest, QUANTILES)
    uses_its_type = fill == 0 and (0.5 <= high <= 1 or 2**15 <= high < 2**16)
    return rest if 0 < high - low < low - fill and not uses_its_type else values
