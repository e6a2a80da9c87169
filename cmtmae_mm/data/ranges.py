"""One range of values for all the files of a data set that are deeper than 8 bits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from random import Random

import numpy as np
from PIL.Image import Image

from cmtmae_mm.data.bands import PEAKS, Samples, type_range
from cmtmae_mm.data.decode import DamagedImage, Source, count_bands, deep_values, veiled_share
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import DICOM_SUFFIXES
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.spec import ALL_BANDS, BY_TYPE, ImageLoadOptions

Range = tuple[float, float]
TIFF_SUFFIXES = (".tif", ".tiff")
DEEP_SUFFIXES = (".png", ".pgm", *TIFF_SUFFIXES)
NAMES_SEEN, FILES_OPENED, FILES_READ, VALUES_KEPT = 4096, 256, 48, 2**16
USUAL_PEAKS = [1, *PEAKS]
QUANTILES = [0.001, 0.999]


def with_reading(files: ImageFiles, known: ImageLoadOptions, given: ImageLoadOptions) -> ImageFiles:
    sample = list(files.spread(NAMES_SEEN).sources())
    return files.read_with(*reading_for(sample, known, given))


def reading_for(
    sources: Sequence[Source], known: ImageLoadOptions, given: ImageLoadOptions
) -> tuple[ImageLoadOptions, str]:
    """As `given`, or else as `known`, or else as a sample suggests; and a line about the range.

    The sample also brings up a missing `--bands` at once.
    """
    reading = known.overridden(given)
    if reading.bands == ALL_BANDS:
        reading = replace(reading, bands=_all_bands(sources))
    if not reading.bands:
        _warn_of_alpha(sources)
    if not (found := _sampled_ranges(sources, reading)):
        if isinstance(given.range, tuple) and not any(_ends_in(s, DICOM_SUFFIXES) for s in sources):
            warn("--range applies only to images deeper than 8 bits, and a sample found none.")
        return reading, ""
    if reading.range is None:
        reading = replace(reading, range=_one_range(found))
    elif not given.range:
        _warn_of_misfit(found, reading.range)
    low, high = reading.range if isinstance(reading.range, tuple) else type_range(next(iter(found)))
    return reading, f"files deeper than 8 bits are read with --range={low:g}:{high:g}"


def _all_bands(sources: Sequence[Source]) -> tuple[int, ...]:
    """Of a sample of the files, which must have equally many."""
    counts: dict[int, Source] = {}
    for source in Random(0).sample(list(sources), min(FILES_READ, len(sources))):
        with suppress(DamagedImage):
            counts.setdefault(count_bands(source), source)
    if len(counts) > 1 and counts.keys() != {1, 3}:
        found = " and ".join(f"{source} has {count}" for count, source in counts.items())
        raise UserError(f"--bands all needs as many bands in each file, but {found}.")
    return tuple(range(1, max(counts, default=3) + 1))


def _ends_in(source: Source, suffixes: tuple[str, ...]) -> bool:
    return str(source).lower().endswith(suffixes)


def _warn_of_alpha(sources: Sequence[Source]) -> None:
    """GDAL and tifffile tag a fourth band as alpha unless they are told not to."""
    tiff = next((source for source in sources if _ends_in(source, TIFF_SUFFIXES)), None)
    with suppress(DamagedImage):
        if tiff and veiled_share(tiff) > 0.5:
            warn(
                f"The last band of {tiff} is tagged as alpha, and blends most of it with white. "
                "If that band is data, such as near infrared, choose with --bands R,G,B."
            )


def _sample(sources: Sequence[Source], reading: ImageLoadOptions) -> Iterator[np.ndarray]:
    """Some values of each deep file, and last its two extremes."""
    likely = [s for s in sources if isinstance(s, Image | Samples) or _ends_in(s, DEEP_SUFFIXES)]
    for source in Random(0).sample(likely, min(FILES_OPENED, len(likely))) or sources[:1]:
        with suppress(DamagedImage):
            values = deep_values(source, reading.bands)
            if values is not None and values.size:
                kept = values
                if len(values) > VALUES_KEPT:  # even steps could meet only one band or column
                    kept = np.random.default_rng(0).choice(values, VALUES_KEPT)
                yield np.append(kept, [values.min(), values.max()]).astype(values.dtype)


def _sampled_ranges(sources: Sequence[Source], reading: ImageLoadOptions) -> dict[np.dtype, Range]:
    """For each kind of number: whole, or floating."""
    by_kind = defaultdict(list)
    for values in islice(_sample(sources, reading), FILES_READ):
        by_kind[np.dtype("f4" if values.dtype.kind == "f" else "u2")].append(values.astype("f8"))
    return {kind: _range_of(parts) for kind, parts in by_kind.items()}


def _range_of(parts: list[np.ndarray]) -> Range:
    """Without hot pixels. Values that fill half of a usual range, such as 12 bits, get it all."""
    least, most = float(min(part[-2] for part in parts)), float(max(part[-1] for part in parts))
    values = _without_fill(np.concatenate([part[:-2] for part in parts]))
    low, high = np.quantile(values, QUANTILES, method="nearest").tolist()
    if high == low or most - least <= 2 * (high - low):
        low, high = least, most
    for peak in USUAL_PEAKS:
        if low >= 0 and high <= peak and (high - low >= peak / 2 or high == low):
            return 0, peak
    return (low, high) if high > low else (low, low + 1)


def _without_fill(values: np.ndarray) -> np.ndarray:
    """A scene's margin is often 0 or -9999 without a tag: one value, far below most others."""
    rest = values[values > (fill := values.min())]
    if 2 * len(rest) < len(values):
        return values
    low, high = np.quantile(rest, QUANTILES)
    uses_its_type = fill == 0 and (0.5 <= high <= 1 or 2**15 <= high < 2**16)
    return rest if 0 < high - low < low - fill and not uses_its_type else values


def _span(found: dict[np.dtype, Range]) -> Range:
    return min(low for low, _ in found.values()), max(high for _, high in found.values())


def _one_range(found: dict[np.dtype, Range]) -> Range | str:
    if all(own == type_range(kind) for kind, own in found.items()):
        return BY_TYPE
    low, high = _span(found)
    if any(4 * (top - bottom) < high - low for bottom, top in found.values()):
        spans = " and ".join(f"{bottom:g}:{top:g}" for bottom, top in found.values())
        raise UserError(f"The files mix the ranges {spans}. Choose one with --range.")
    return low, high


def _warn_of_misfit(found: dict[np.dtype, Range], recorded: Range | str) -> None:
    for kind, (low, high) in found.items():
        bottom, top = recorded if isinstance(recorded, tuple) else type_range(kind)
        if min(high, top) - max(low, bottom) < max(high - low, top - bottom) / 4:
            warn(
                f"The recorded range is {bottom:g}:{top:g}, so these images will be dark or cut "
                f"off. Their own is --range={low:g}:{high:g}."
            )
