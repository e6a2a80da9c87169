"""The bands and the range in which a command reads its images, where the user gives none.

What learns from a set of images takes one range from that set. What is already trained does not,
so that an image's result never depends on the other images.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np

from cmtmae_mm.data.decode import (
    DamagedImage,
    Member,
    Source,
    count_bands,
    deep_values,
    is_deep,
    read_image,
    rescaled_values,
)
from cmtmae_mm.data.depths import Range, range_of_all, range_of_one, thinned, type_range
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import DICOM_SUFFIXES, suffix_of
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ALL_BANDS, BY_FILE, BY_TYPE, ImageOptions
from cmtmae_mm.runtime.console import warn

Ranges = dict[np.dtype, Range]  # for each kind of number: whole, or floating
TIFF_SUFFIXES = (".tif", ".tiff")
DEEP_SUFFIXES = (".png", ".pgm", *TIFF_SUFFIXES)
NAMES_SEEN, FILES_OPENED, FILES_READ, TIFFS_TRIED = 4096, 256, 48, 3
SCANS_READ = 8


def with_reading(files: ImageFiles, known: ImageOptions, given: ImageOptions) -> ImageFiles:
    """The files with `reading_for` them."""
    sample = list(files.spread(NAMES_SEEN).sources())
    return files.read_with(*reading_for(sample, known, given))


def with_encoders_reading(
    files: ImageFiles, known: ImageOptions, given: ImageOptions
) -> ImageFiles:
    """The files with `reading_for_encoder` of them."""
    sample = list(files.spread(NAMES_SEEN).sources())
    return files.read_with(*reading_for_encoder(sample, known, given))


def reading_for(
    sources: Sequence[Source], known: ImageOptions, given: ImageOptions
) -> tuple[ImageOptions, str]:
    """How to read a set that is learnt from, and a line about the range.

    The options are as `given`, or else as `known`, or else as a sample of the set suggests. A known
    range that is far too wide for the set, such as another camera's, gives way to the set's own.
    """
    reading = known.overridden(given)
    if reading.bands == ALL_BANDS:
        reading = replace(reading, bands=_all_bands(sources))
    found = _survey(sources, reading, given)
    if given.range:
        return reading, _describe(reading, found)
    if known.range and not _suits(known.range, found):
        _check_is_no_window(known.range, found)
        reading = replace(reading, range=None)
    if not _suits_dicom(reading.range, sources):
        reading = replace(reading, range=None)
    if found and reading.range is None:
        reading = replace(reading, range=_one_range(found))
    return reading, _describe(reading, found)


def reading_for_encoder(
    sources: Sequence[Source], known: ImageOptions, given: ImageOptions
) -> tuple[ImageOptions, str]:
    """As `reading_for`, but without a range each image has its own, as in a viewer."""
    reading = _for_any_image(sources, known.overridden(given))
    found = _survey(sources, reading, given)
    _note_unusual_values(sources, found, known, given)
    if reading.range is not None:
        return reading, _describe(reading, found)
    note = ""
    if found:
        note = (
            "each file deeper than 8 bits is read in its own range, and "
            f"{_as_option(_span(found))} would give these a common one"
        )
    return replace(reading, range=BY_FILE), note


def reading_for_model(
    sources: Sequence[Source], known: ImageOptions, given: ImageOptions
) -> ImageOptions:
    """How a finished model reads these images.

    A guessed range would change their brightness, and with it the labels. So without a range,
    only those deep images are taken that show that they use all of their type's.
    """
    reading = _for_any_image(sources, known.overridden(given))
    _note_unusual_values(sources, _survey(sources, reading, given), known, given)
    if reading.range is None:
        for source in sources:
            with suppress(DamagedImage):  # it is named when its turn comes
                _check_uses_its_type(source, reading.bands)
    return reading


def _check_uses_its_type(source: Source, bands: tuple[int, ...] | None) -> None:
    values = deep_values(source, bands) if is_deep(source) else None
    if values is None:
        return
    suggested = range_of_one(values)
    if suggested != type_range(values.dtype):
        raise UserError(
            f"{source} is deeper than 8 bits, and the model records no range for such images.\n"
            f"Give the values of black and white. Its own suggest {_as_option(suggested)}."
        )


def _for_any_image(sources: Sequence[Source], reading: ImageOptions) -> ImageOptions:
    """Lists the bands of `all`. A colour image keeps its colours among grey ones."""
    if reading.bands != ALL_BANDS:
        return reading
    bands = _all_bands(sources)
    return replace(reading, bands=(1, 2, 3) if bands == (1,) else bands)


def _all_bands(sources: Sequence[Source]) -> tuple[int, ...]:
    """The bands of a sample of the files, which must have equally many."""
    counts: dict[int, Source] = {}
    for source in Random(0).sample(list(sources), min(FILES_READ, len(sources))):
        with suppress(DamagedImage):
            counts.setdefault(count_bands(source), source)
    if len(counts) > 1 and counts.keys() != {1, 3}:
        found = " and ".join(f"{source} has {count}" for count, source in counts.items())
        raise UserError(f"--bands all needs as many bands in each file, but {found}.")
    return tuple(range(1, max(counts, default=3) + 1))


def _survey(sources: Sequence[Source], reading: ImageOptions, given: ImageOptions) -> Ranges:
    """The ranges in a sample of the images. It brings up options that do not fit them at once."""
    if not reading.bands:
        _try_some_tiffs(sources)
    by_kind = defaultdict(list)
    for values in islice(_deep_sample(sources, reading), FILES_READ):
        by_kind[np.dtype("f4" if values.dtype.kind == "f" else "u2")].append(thinned(values))
    found = {kind: range_of_all(images) for kind, images in by_kind.items()}
    if not found and isinstance(given.range, tuple) and not any(map(_is_dicom, sources)):
        warn("--range applies only to images deeper than 8 bits, and a sample found none.")
    return found


def _try_some_tiffs(sources: Sequence[Source]) -> None:
    """Only its pixels show that a fourth band is no transparency, and needs --bands."""
    tiffs = [source for source in sources if _ends_in(source, TIFF_SUFFIXES)]
    for tiff in Random(0).sample(tiffs, min(TIFFS_TRIED, len(tiffs))):
        with suppress(DamagedImage):
            read_image(tiff)


def _deep_sample(sources: Sequence[Source], reading: ImageOptions) -> Iterator[np.ndarray]:
    """The values of each deep image in a sample."""
    likely = [s for s in sources if not _is_file(s) or _ends_in(s, DEEP_SUFFIXES)]
    for source in Random(0).sample(likely, min(FILES_OPENED, len(likely))) or sources[:1]:
        with suppress(DamagedImage):
            values = deep_values(source, reading.bands)
            if values is not None and values.size:
                yield values


def _is_file(source: Source) -> bool:
    return isinstance(source, Path | Member)


def _ends_in(source: Source, suffixes: tuple[str, ...]) -> bool:
    return str(source).lower().endswith(suffixes)


def _is_dicom(source: Source) -> bool:
    return isinstance(source, Path | Member) and suffix_of(source) in DICOM_SUFFIXES


def _span(found: Ranges) -> Range:
    return min(low for low, _ in found.values()), max(high for _, high in found.values())


def _one_range(found: Ranges) -> Range | str:
    if all(own == type_range(kind) for kind, own in found.items()):
        return BY_TYPE
    low, high = _span(found)
    if any(4 * (top - bottom) < high - low for bottom, top in found.values()):
        spans = " and ".join(f"{bottom:g}:{top:g}" for bottom, top in found.values())
        raise UserError(f"The files mix the ranges {spans}. Choose one with --range.")
    return low, high


def _as_option(limits: Range) -> str:
    return f"--range={limits[0]:g}:{limits[1]:g}"


def _describe(reading: ImageOptions, found: Ranges) -> str:
    if not found:
        return ""
    limits = reading.range if isinstance(reading.range, tuple) else type_range(next(iter(found)))
    return f"files deeper than 8 bits are read with {_as_option(limits)}"


def _suits(recorded: Range | str, found: Ranges) -> bool:
    """Whether it shares a quarter of the wider range with the images' own."""
    for kind, (low, high) in found.items():
        bottom, top = recorded if isinstance(recorded, tuple) else type_range(kind)
        if min(high, top) - max(low, bottom) < max(high - low, top - bottom) / 4:
            return False
    return True


def _check_is_no_window(recorded: Range | str, found: Ranges) -> None:
    """A narrow range within the images' own may have been chosen, or be another device's."""
    if not isinstance(recorded, tuple):
        return
    (bottom, top), (low, high) = recorded, _span(found)
    if top - bottom < high - low and low < (bottom + top) / 2 < high:
        raise UserError(
            "The range that the encoder records would cut off most of these images' own.\n"
            f"Give {_as_option(recorded)} to keep it, or {_as_option((low, high))} for theirs."
        )


def _suits_dicom(recorded: Range | str | None, sources: Sequence[Source]) -> bool:
    """A range for scans is a window, so their values need only span half of it."""
    if not isinstance(recorded, tuple):
        return True
    scans, extremes = list(filter(_is_dicom, sources[:NAMES_SEEN])), []
    for scan in Random(0).sample(scans, min(SCANS_READ, len(scans))):
        with suppress(DamagedImage):
            values = rescaled_values(scan)
            if values is not None and values.size:
                extremes += [values.min(), values.max()]
    if not extremes:
        return True
    bottom, top = recorded
    return bool(min(max(extremes), top) - max(min(extremes), bottom) >= (top - bottom) / 2)


def _note_unusual_values(
    sources: Sequence[Source], found: Ranges, known: ImageOptions, given: ImageOptions
) -> None:
    """Trained weights keep their range, since a dark image must stay dark."""
    if not known.range or given.range:
        return
    if not _suits(known.range, found) or not _suits_dicom(known.range, sources):
        theirs = f" Theirs is {_as_option(_span(found))}." if found else ""
        warn(
            "These images are much darker or brighter than those of training. If they come from "
            f"another device, give its --range.{theirs}"
        )
