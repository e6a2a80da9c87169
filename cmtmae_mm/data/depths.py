"""Which values of an image deeper than 8 bits stand for black and for white."""

from typing import NamedTuple

import numpy as np

ValueRange = tuple[float, float]  # the values of black and of white

PEAKS = [2**bits - 1 for bits in range(8, 17)]  # the highest values of 8 to 16 bits
CAMERA_PEAKS = [1, *PEAKS[::2]]  # of shares, and of 8, 10, 12, 14 and 16 bits
EIGHT_BITS_TO_16 = 257  # the factor that takes 255 to 65535
LEAST_SHARE_OF_PEAK = 1 / 8  # that one image must span to be read from 0 to that peak
OUTLIER_QUANTILES = [0.001, 0.999]
VALUES_SAMPLED = 2**16  # of each image


class ValueSample(NamedTuple):
    """Some of an image's values, and the extremes of them all."""

    values: np.ndarray
    lowest: float
    highest: float

    @classmethod
    def of(cls, values: np.ndarray) -> "ValueSample":
        sampled = values
        if len(values) > VALUES_SAMPLED:  # at even steps, they could all be of one band or column
            sampled = np.random.default_rng(0).choice(values, VALUES_SAMPLED)
        return cls(sampled.astype(np.float64), float(values.min()), float(values.max()))


def type_range(dtype: np.dtype) -> ValueRange:
    """Returns the range that a type of number has by convention."""
    if dtype.kind in "fb":
        return 0, 1
    if dtype == np.int8:
        return -128, 127
    if dtype.itemsize == 1:
        return 0, 255
    return 0, 65535


def range_of_one(values: np.ndarray) -> ValueRange:
    """Returns a single image's range: the fewest bits that hold its values, or else their span."""
    if not values.size or _came_from_8_bits(values):
        return type_range(values.dtype)
    low, high = _span_without_outliers([ValueSample.of(values)])
    return _usual_range_or_span(low, high, CAMERA_PEAKS, LEAST_SHARE_OF_PEAK)


def range_of_all(samples: list[ValueSample]) -> ValueRange:
    """Returns a set's range: a usual one if the images fill half of it, or else their span."""
    low, high = _span_without_outliers(samples)
    return _usual_range_or_span(low, high, [1, *PEAKS], least_share=1 / 2)


def _came_from_8_bits(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" and not (values % EIGHT_BITS_TO_16).any()


def _usual_range_or_span(
    low: float, high: float, peaks: list[int], least_share: float
) -> ValueRange:
    """Returns 0 and the first peak that holds the values, if they span enough of that."""
    is_flat = high == low
    for peak in peaks:
        holds_values = low >= 0 and high <= peak
        if holds_values and (is_flat or high - low >= least_share * peak):
            return 0, peak
    return (low, low + 1) if is_flat else (low, high)


def _span_without_outliers(samples: list[ValueSample]) -> ValueRange:
    """Returns the lowest and the highest value, unless those are hot pixels or a margin."""
    lowest = min(sample.lowest for sample in samples)
    highest = max(sample.highest for sample in samples)
    values = _without_margin(np.concatenate([sample.values for sample in samples]))
    low, high = np.quantile(values, OUTLIER_QUANTILES, method="nearest").tolist()
    has_outliers = high > low and highest - lowest > 2 * (high - low)
    return (low, high) if has_outliers else (lowest, highest)


def _without_margin(values: np.ndarray) -> np.ndarray:
    """Drops a scene's untagged margin: one value, such as 0 or -9999, far below most others."""
    fill = values.min()
    rest = values[values > fill]
    if 2 * len(rest) < len(values):
        return values
    low, high = np.quantile(rest, OUTLIER_QUANTILES)
    is_far_below = 0 < high - low < low - fill
    spans_its_type = fill == 0 and (0.5 <= high <= 1 or 2**15 <= high < 2**16)
    return rest if is_far_below and not spans_its_type else values
