"""Chooses the bands and the range in which a command reads its images, where the user gives none.

What learns from a set of images takes one range from that set. What is already trained does not,
so that an image's result never depends on the other images.

Throughout, `given` are the user's options, and `known` those that an encoder or a model records.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from cmtmae_mm.data.bands import RGB_BANDS
from cmtmae_mm.data.decode import (
    DamagedImage,
    Member,
    Source,
    count_bands,
    deep_values,
    dicom_values,
    is_deep,
    read_image,
)
from cmtmae_mm.data.depths import ValueRange, ValueSample, range_of_all, range_of_one, type_range
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import DICOM_SUFFIXES, suffix_of
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ALL_BANDS, BY_FILE, BY_TYPE, ImageOptions
from cmtmae_mm.runtime.console import warn

TIFF_SUFFIXES = (".tif", ".tiff")
DEEP_SUFFIXES = (".png", ".pgm", *TIFF_SUFFIXES)

# The sizes of the samples that are taken from a set.
NAMES_SEEN = 4096
FILES_OPENED = 256  # in search of deep ones
FILES_READ = 48  # for their values or their number of bands
TIFFS_TRIED = 3
SCANS_READ = 8

# A survey has the range of a set's deep images, for each of these two kinds of number in it.
WHOLE_NUMBERS = np.dtype("u2")
FLOATS = np.dtype("f4")
RangeSurvey = dict[np.dtype, ValueRange]


class ChosenReading(NamedTuple):
    reading: ImageOptions
    note: str  # tells the user the range, if the set has deep images


def files_for_training(files: ImageFiles, known: ImageOptions, given: ImageOptions) -> ImageFiles:
    """Returns the files with the options that `reading_for_training` chooses."""
    sources = list(files.spread(NAMES_SEEN).sources())
    chosen = reading_for_training(sources, known, given)
    return files.read_with(chosen.reading, chosen.note)


def files_for_embedding(files: ImageFiles, known: ImageOptions, given: ImageOptions) -> ImageFiles:
    """Returns the files with the options that `reading_for_embedding` chooses."""
    sources = list(files.spread(NAMES_SEEN).sources())
    chosen = reading_for_embedding(sources, known, given)
    return files.read_with(chosen.reading, chosen.note)


def reading_for_training(
    sources: Sequence[Source], known: ImageOptions, given: ImageOptions
) -> ChosenReading:
    """Chooses how to read a set that is learnt from.

    The options are as `given`, or else as `known`, or else as a sample of the set suggests. A known
    range that is far too wide for the set, such as another camera's, gives way to the set's own.
    """
    reading = known.overridden(given)
    if reading.bands == ALL_BANDS:
        reading = replace(reading, bands=_all_bands(sources))
    survey = _survey(sources, reading, given)
    if not given.range:
        reading = replace(reading, range=_range_to_learn_in(sources, survey, known))
    return ChosenReading(reading, _describe(reading, survey))


def reading_for_embedding(
    sources: Sequence[Source], known: ImageOptions, given: ImageOptions
) -> ChosenReading:
    """Chooses how an encoder reads images. Without a range, each has its own, as in a viewer."""
    reading = _with_bands_listed(sources, known.overridden(given))
    survey = _survey(sources, reading, given)
    _warn_of_unusual_values(sources, survey, known, given)
    if reading.range is not None:
        return ChosenReading(reading, _describe(reading, survey))
    note = ""
    if survey:
        note = (
            "each file deeper than 8 bits is read in its own range, and "
            f"{_as_option(_span(survey))} would give these a common one"
        )
    return ChosenReading(replace(reading, range=BY_FILE), note)


def reading_for_predicting(
    sources: Sequence[Source], known: ImageOptions, given: ImageOptions
) -> ImageOptions:
    """Chooses how a finished model reads images.

    A guessed range would change their brightness, and with it the labels. So without a range, a
    deep image is refused unless it shows that it uses all of its type's.
    """
    reading = _with_bands_listed(sources, known.overridden(given))
    survey = _survey(sources, reading, given)
    _warn_of_unusual_values(sources, survey, known, given)
    if reading.range is None:
        for source in sources:
            with suppress(DamagedImage):  # it is named when its turn comes
                _check_uses_its_type(source, reading)
    return reading


def _check_uses_its_type(source: Source, reading: ImageOptions) -> None:
    values = deep_values(source, reading) if is_deep(source) else None
    if values is None:
        return
    suggested = range_of_one(values)
    if suggested != type_range(values.dtype):
        raise UserError(
            f"{source} is deeper than 8 bits, and the model records no range for such images.\n"
            f"Give the values of black and white. Its own suggest {_as_option(suggested)}."
        )


# The bands that `all` stands for.


def _with_bands_listed(sources: Sequence[Source], reading: ImageOptions) -> ImageOptions:
    """Lists the bands of `all`, such that a colour image among grey ones keeps its colours."""
    if reading.bands != ALL_BANDS:
        return reading
    bands = _all_bands(sources)
    return replace(reading, bands=RGB_BANDS if len(bands) == 1 else bands)


def _all_bands(sources: Sequence[Source]) -> tuple[int, ...]:
    """Returns the bands of a sample of the files, which must have equally many."""
    example_by_count: dict[int, Source] = {}
    for source in _sample(sources, FILES_READ):
        with suppress(DamagedImage):
            example_by_count.setdefault(count_bands(source), source)
    is_grey_and_rgb = example_by_count.keys() == {1, 3}
    if len(example_by_count) > 1 and not is_grey_and_rgb:
        counts = " and ".join(f"{source} has {count}" for count, source in example_by_count.items())
        raise UserError(f"--bands all needs as many bands in each file, but {counts}.")
    return tuple(range(1, max(example_by_count, default=3) + 1))


# Surveying a set.


def _survey(sources: Sequence[Source], reading: ImageOptions, given: ImageOptions) -> RangeSurvey:
    """Finds the ranges in a sample of the images, and brings up options that do not fit them."""
    if not reading.bands:
        _try_some_tiffs(sources)
    samples_by_kind = defaultdict(list)
    for values in islice(_values_of_deep_images(sources, reading), FILES_READ):
        kind = FLOATS if values.dtype.kind == "f" else WHOLE_NUMBERS
        samples_by_kind[kind].append(ValueSample.of(values))
    survey: RangeSurvey = {kind: range_of_all(samples) for kind, samples in samples_by_kind.items()}
    if not survey and isinstance(given.range, tuple) and not any(map(_is_dicom, sources)):
        warn("--range applies only to images deeper than 8 bits, and a sample found none.")
    return survey


def _try_some_tiffs(sources: Sequence[Source]) -> None:
    """Reads a few TIFFs, since only their pixels show that a fourth band needs --bands."""
    tiffs = [source for source in sources if _ends_in(source, TIFF_SUFFIXES)]
    for tiff in _sample(tiffs, TIFFS_TRIED):
        with suppress(DamagedImage):
            read_image(tiff)


def _values_of_deep_images(
    sources: Sequence[Source], reading: ImageOptions
) -> Iterator[np.ndarray]:
    candidates = [source for source in sources if _may_be_deep(source)]
    # If none may be deep, one image is still opened, which refuses bands that it lacks.
    for source in _sample(candidates, FILES_OPENED) or sources[:1]:
        with suppress(DamagedImage):
            values = deep_values(source, reading)
            if values is not None and values.size:
                yield values


def _sample(sources: Sequence[Source], limit: int) -> list[Source]:
    return Random(0).sample(sources, min(limit, len(sources)))


def _may_be_deep(source: Source) -> bool:
    is_file = isinstance(source, Path | Member)
    return not is_file or _ends_in(source, DEEP_SUFFIXES)


def _ends_in(source: Source, suffixes: tuple[str, ...]) -> bool:
    return str(source).lower().endswith(suffixes)


def _is_dicom(source: Source) -> bool:
    return isinstance(source, Path | Member) and suffix_of(source) in DICOM_SUFFIXES


# Comparing a known range with the set's.


def _range_to_learn_in(
    sources: Sequence[Source], survey: RangeSurvey, known: ImageOptions
) -> ValueRange | str | None:
    """Returns the known range if it suits the set, and else the set's own, if it has one."""
    if known.range:
        if not _suits_deep_images(known, survey):
            _check_is_not_narrow(known, survey)
        elif _suits_dicom(known, sources):
            return known.range
    return _common_range(survey) if survey else None


def _warn_of_unusual_values(
    sources: Sequence[Source], survey: RangeSurvey, known: ImageOptions, given: ImageOptions
) -> None:
    """Warns of a known range that does not suit. It is kept, since a dark image must stay dark."""
    if not known.range or given.range:
        return
    if _suits_deep_images(known, survey) and _suits_dicom(known, sources):
        return
    message = (
        "These images are much darker or brighter than those of training. If they come from "
        "another device, give its --range."
    )
    if survey:
        message += f" Theirs is {_as_option(_span(survey))}."
    warn(message)


def _suits_deep_images(known: ImageOptions, survey: RangeSurvey) -> bool:
    """Whether the known range and the set's share a quarter of the wider one."""
    for kind, surveyed in survey.items():
        recorded = _range_for_type(known, kind)
        if _overlap(recorded, surveyed) < max(_width(recorded), _width(surveyed)) / 4:
            return False
    return True


def _suits_dicom(known: ImageOptions, sources: Sequence[Source]) -> bool:
    """Whether the values of any DICOM scans span half of the known range, which is a window."""
    if not isinstance(known.range, tuple):
        return True
    scans = [source for source in sources[:NAMES_SEEN] if _is_dicom(source)]
    extremes = []
    for scan in _sample(scans, SCANS_READ):
        with suppress(DamagedImage):
            values = dicom_values(scan)
            if values is not None and values.size:
                extremes += [values.min(), values.max()]
    if not extremes:
        return True
    span = min(extremes), max(extremes)
    return bool(_overlap(known.range, span) >= _width(known.range) / 2)


def _check_is_not_narrow(known: ImageOptions, survey: RangeSurvey) -> None:
    """Refuses a narrow range within the set's, which may be deliberate or another device's."""
    if not isinstance(known.range, tuple):
        return
    span = _span(survey)
    low, high = span
    middle = sum(known.range) / 2
    if _width(known.range) < _width(span) and low < middle < high:
        raise UserError(
            "The range that the encoder records would cut off most of these images' own.\n"
            f"Give {_as_option(known.range)} to keep it, or {_as_option(span)} for theirs."
        )


def _common_range(survey: RangeSurvey) -> ValueRange | str:
    """Returns one range for both kinds of number, unless that would flatten either."""
    if all(surveyed == type_range(kind) for kind, surveyed in survey.items()):
        return BY_TYPE
    span = _span(survey)
    if any(4 * _width(surveyed) < _width(span) for surveyed in survey.values()):
        ranges = " and ".join(f"{low:g}:{high:g}" for low, high in survey.values())
        raise UserError(f"The files mix the ranges {ranges}. Choose one with --range.")
    return span


def _describe(reading: ImageOptions, survey: RangeSurvey) -> str:
    if not survey:
        return ""
    first_kind = next(iter(survey))
    option = _as_option(_range_for_type(reading, first_kind))
    return f"files deeper than 8 bits are read with {option}"


# Arithmetic on ranges.


def _range_for_type(reading: ImageOptions, dtype: np.dtype) -> ValueRange:
    return reading.range if isinstance(reading.range, tuple) else type_range(dtype)


def _span(survey: RangeSurvey) -> ValueRange:
    return min(low for low, _ in survey.values()), max(high for _, high in survey.values())


def _width(limits: ValueRange) -> float:
    low, high = limits
    return high - low


def _overlap(first: ValueRange, second: ValueRange) -> float:
    return min(first[1], second[1]) - max(first[0], second[0])


def _as_option(limits: ValueRange) -> str:
    low, high = limits
    return f"--range={low:g}:{high:g}"
