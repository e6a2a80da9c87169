"""The scheme that turns masks' values into class numbers, and what the values say of it alone."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.mask_values import (
    LEVEL_GAP,
    MID_GREY,
    NO_DATA,
    WHITE,
    Survey,
    stored_values,
    value_name,
)
from cmtmae_mm.labels.samples import IGNORED

BACKGROUND = "background"
TWO_CLASSES = [BACKGROUND, "foreground"]
# Masks are taken to be smoothed only with more thin values, and a larger value, than these.
MOST_THIN_CLASSES = 4
LARGEST_USUAL_CLASS_NUMBER = 64


class Scheme(NamedTuple):
    """What the values in a set of masks mean."""

    classes: list[str]
    numbers: dict[int, int]  # each stored value's class number, or IGNORED
    note: str  # tells the user
    by_colour: bool = False  # a palette's colours count, and not its indices
    by_rank: bool = False  # the values that occur are the classes, in rising order
    codes: Sequence[int] | None = None  # each class's value in predicted masks, if not its number
    are_objects: bool = False  # any value but 0 is an object of the one class
    later_masks: Mapping[Path, Sequence[Path]] = MappingProxyType({})  # by a photo's first mask

    def read(self, path: Path) -> np.ndarray:
        """Returns a photo's class numbers, from its first mask and any later ones.

        A later mask's classes cover everything, and its ignored pixels only the background.
        """
        mask = self._read_file(path)
        for later_path in self.later_masks.get(path, ()):
            later = self._read_file(later_path)
            covers = (later != 0) & ((later != IGNORED) | (mask == 0))
            mask[covers] = later[covers]
        return mask

    def _read_file(self, path: Path) -> np.ndarray:
        stored = stored_values(path, self.by_colour)
        values, value_indices = np.unique(stored, return_inverse=True)
        numbers = np.array([self.numbers[value] for value in values.tolist()], np.uint8)
        return numbers[value_indices].reshape(stored.shape)

    def as_recorded(self) -> dict[str, Any]:
        """Returns the `mask_values` of a model file."""
        numbers = {0: 0, 1: 1} if self.are_objects else self.numbers
        record: dict[str, Any] = {
            "values": list(numbers),
            "numbers": list(numbers.values()),
            "by_colour": self.by_colour,
        }
        if self.codes:
            record["codes"] = self.codes
        if self.are_objects:
            record["are_objects"] = True
        return record

    def ignoring(self, no_data: set[int]) -> "Scheme":
        if not no_data:
            return self
        values = sorted(no_data)
        numbers = self.numbers | dict.fromkeys(values, IGNORED)
        listed = " and ".join(value_name(value) for value in values)
        return self._replace(numbers=numbers, note=f"{self.note} No data is ignored: {listed}.")


def scheme_for_objects(survey: Survey, classes: list[str]) -> Scheme:
    """Returns the scheme in which 0 is the background, and every other value one object."""
    ignored = survey.no_data_in.keys() - {0}
    counts_up_to_255 = IGNORED - 1 in survey.pixels
    if survey.white_meets_others and not counts_up_to_255:
        ignored.add(IGNORED)
    numbers = {value: IGNORED if value in ignored else int(value != 0) for value in survey.pixels}
    note = f"Each value in the masks is one object, and all the objects are {classes[1]}."
    return Scheme(classes, numbers, note, survey.by_colour, by_rank=True, are_objects=True)


def scheme_from_values(survey: Survey, no_data: set[int], class_count: int = 0) -> Scheme:
    """Returns what the values other than `no_data` mean by themselves.

    Those below a model's `class_count` are class numbers, however few of them occur.
    """
    survey = survey.without(no_data)
    values = sorted(survey.pixels)
    if survey.is_black_and_white():
        return _black_and_white_scheme(survey)
    if survey.has_two_sides():
        numbers = {value: int(value not in survey.no_data_in) for value in values}
        note = "Masks have one class, so what they mark as no data is the background."
        return Scheme(TWO_CLASSES, numbers, note, survey.by_colour, by_rank=True)

    _check_not_smoothed(survey)
    gaps = [higher - lower for lower, higher in pairwise(values)]
    are_grey_levels = not survey.palette and min(gaps, default=0) >= LEVEL_GAP
    if are_grey_levels or values[-1] > WHITE:
        classes = [value_name(value) for value in values]
        ranks = {value: rank for rank, value in enumerate(values)}
        note = "Each colour or grey level in the masks is a class, and none is ignored."
        return Scheme(classes, ranks, note, survey.by_colour, by_rank=True)
    return _numbers_or_codes(survey, class_count, zero_is_no_data=0 in no_data)


def _black_and_white_scheme(survey: Survey) -> Scheme:
    note = "Masks are black and white: 255 is the foreground, not 'ignore'"
    threshold = 1
    has_soft_edges = not survey.pixels.keys() <= {0, 1, WHITE}
    if has_soft_edges:
        note += ", and soft edges are cut at half"
        threshold = MID_GREY
    numbers = {value: int(value >= threshold) for value in sorted(survey.pixels)}
    return Scheme(TWO_CLASSES, numbers, f"{note}.", survey.by_colour, by_rank=True)


def _check_not_smoothed(survey: Survey) -> None:
    """Refuses masks with values that are blends of classes, as smoothing and JPEG make them."""
    values = sorted(survey.pixels)
    thin = [value for value in values if not survey.solid_pixels[value]]
    is_mostly_thin = len(thin) > max(MOST_THIN_CLASSES, len(values) / 2)
    is_smoothed = is_mostly_thin and not survey.palette and values[-1] > LARGEST_USUAL_CLASS_NUMBER
    has_too_many = len(survey.pixels.keys() - {IGNORED}) > IGNORED
    if survey.jpeg or is_smoothed or has_too_many:
        example = survey.jpeg or survey.first_in[max(thin or values)]
        raise UserError(
            f"{example} has values that are no classes: the masks have {len(values):,} in all. "
            "Unless they are black and white, save them as PNG without smoothing, with at most "
            "255 classes."
        )


def _numbers_or_codes(survey: Survey, class_count: int, zero_is_no_data: bool) -> Scheme:
    """Takes values for class numbers if they count from 0 or 1 with few gaps, else for codes."""
    values = sorted(survey.pixels)
    used = [value for value in values if value not in (NO_DATA, IGNORED)]
    if len(used) < 2:
        raise UserError(
            f"The masks, such as {survey.first_in[values[0]]}, hold one class; two are needed."
        )
    ignored = ", and 255 is ignored" if IGNORED in values else ""
    numbers = dict.fromkeys(values, IGNORED)

    span = used[-1] + 1
    count_from_zero = used[0] == 0 and 2 * len(used) >= span
    count_from_one = used[0] == 1 and len(used) == used[-1] and not zero_is_no_data
    if count_from_zero or count_from_one or span <= class_count:
        classes = TWO_CLASSES if used == [0, 1] else [str(number) for number in range(span)]
        numbers |= {value: value for value in used}
        return Scheme(classes, numbers, f"Masks hold class numbers{ignored}.", survey.by_colour)

    classes = [str(code) for code in used]
    numbers |= {code: rank for rank, code in enumerate(used)}
    note = f"Each code in the masks is a class{ignored}. Predicted masks hold the same codes."
    return Scheme(classes, numbers, note, survey.by_colour, codes=used)
