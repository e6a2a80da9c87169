"""One range of values for all the files of a data set that are deeper than 8 bits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from random import Random

import numpy as np
from PIL.Image import Image

from cmtmae_mm.data.bands import type_range
from cmtmae_mm.data.decode import DamagedImage, Source, deep_values
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.spec import BY_TYPE, Reading

Range = tuple[float, float]
DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".pgm")
NAMES_SEEN, FILES_OPENED, FILES_READ, VALUES_KEPT = 4096, 256, 48, 2**16
USUAL_PEAKS = [1, *(2**bits - 1 for bits in range(8, 17))]


def with_reading(files: ImageFiles, known: Reading, given: Reading) -> ImageFiles:
    sample = list(files.spread(NAMES_SEEN).sources())
    files.reading, files.note = reading_for(sample, known, given)
    return files


def reading_for(sources: Sequence[Source], known: Reading, given: Reading) -> tuple[Reading, str]:
    """As `given`, or else as `known`, or else as a sample suggests; and a line about the range.

    The sample also brings up a missing `--bands` at once.
    """
    reading = known.overridden(given)
    if not (found := _sampled_ranges(sources, reading)):
        return reading, ""
    if reading.range is None:
        reading = replace(reading, range=_one_range(found))
    elif not given.range:
        _warn_of_misfit(found, reading.range)
    low, high = reading.range if isinstance(reading.range, tuple) else type_range(next(iter(found)))
    return reading, f"files deeper than 8 bits are read with --range={low:g}:{high:g}"


def _sample(sources: Sequence[Source], reading: Reading) -> Iterator[np.ndarray]:
    """Some values of each deep file, and last its two extremes."""
    likely = [s for s in sources if isinstance(s, Image) or str(s).lower().endswith(DEEP_SUFFIXES)]
    for source in Random(0).sample(likely, min(FILES_OPENED, len(likely))) or sources[:1]:
        with suppress(DamagedImage):
            values = deep_values(source, reading.bands)
            if values is not None and values.size:
                kept = values[:: max(1, len(values) // VALUES_KEPT) | 1]
                yield np.append(kept, [values.min(), values.max()]).astype(values.dtype)


def _sampled_ranges(sources: Sequence[Source], reading: Reading) -> dict[np.dtype, Range]:
    """For each kind of number: whole, or floating."""
    by_kind = defaultdict(list)
    for values in islice(_sample(sources, reading), FILES_READ):
        by_kind[np.dtype("f4" if values.dtype.kind == "f" else "u2")].append(values.astype("f8"))
    return {kind: _range_of(parts) for kind, parts in by_kind.items()}


def _range_of(parts: list[np.ndarray]) -> Range:
    """Without hot pixels. Values that fill half of a usual range, such as 12 bits, get it all."""
    least, most = float(min(part[-2] for part in parts)), float(max(part[-1] for part in parts))
    low, high = np.quantile(np.concatenate([part[:-2] for part in parts]), [0.001, 0.999]).tolist()
    if high == low or most - least <= 2 * (high - low):
        low, high = least, most
    for peak in USUAL_PEAKS:
        if low >= 0 and high <= peak and (high - low >= peak / 2 or high == low):
            return 0, peak
    return (low, high) if high > low else (low, low + 1)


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
