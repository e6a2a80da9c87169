"""Whether the values in masks number single objects, as StarDist's and Cellpose's do."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from cmtmae_mm.data.decode import read_whole
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.mask_values import Survey, stored_values
from cmtmae_mm.labels.samples import IGNORED

MASKS_MEASURED, LONGEST_SIDE = 24, 2048
WHOLE_SHARE = 0.8  # of the objects, at least, are in one piece
COUNTED_SHARE = 0.9  # of the masks, at least, count their objects from 1 without a gap
FEW, CROWD = 5, 10  # fewer values than these say little of what they are
STEADY = 0.25  # a class's variance in place or look, as a share of that of all the values
LEAST_CONTRAST = 10  # in levels of 255, for a region to stand out from the background


class Verdict(Enum):
    CLASSES = auto()
    OBJECTS = auto()
    OPEN = auto()


class Region(NamedTuple):
    """All the pixels of one value in one mask."""

    value: int
    is_whole: bool  # one piece, and more than a line
    place: np.ndarray  # its centre, as shares of the sides
    look: np.ndarray  # the photo's mean colour there
    contrast: float  # how far that lies from the background's
    form: np.ndarray  # its size, proportion, share of its box, and the spread of its colours


def classes_or_objects(survey: Survey, pairs: Sequence[tuple[Path, Path]]) -> Verdict:
    """`pairs` are each photo and its mask.

    An object is one piece, and its number says nothing of it: each mask counts from 1, or no
    number comes twice. A class may be one piece too, but keeps its look or its place.
    """
    values = survey.pixels.keys() - {0, IGNORED} - survey.no_data_in.keys()
    if 0 not in survey.pixels or len(values) < 3 or survey.lossy:
        return Verdict.CLASSES
    measured = pairs[:: math.ceil(len(pairs) / MASKS_MEASURED)]
    masks = [own for photo, mask in measured if (own := _regions(photo, mask, values, survey))]
    regions = [region for own in masks for region in own]
    if not regions or np.mean([region.is_whole for region in regions]) < WHOLE_SHARE:
        return Verdict.CLASSES
    if len(values) > IGNORED:
        return Verdict.OBJECTS
    numbers = np.array([region.value for region in regions])
    if _is_steady(numbers, np.stack([region.look for region in regions])):
        return Verdict.CLASSES
    keeps_places = _is_steady(numbers, np.stack([region.place for region in regions]))
    counts = [len(own) for own in masks]
    gapless = np.mean([own[-1].value == len(own) for own in masks])
    is_counted = gapless >= COUNTED_SHARE and len(set(counts)) >= 3
    if is_counted and max(counts) >= FEW:
        return Verdict.OPEN if keeps_places else Verdict.OBJECTS
    if keeps_places or survey.is_black_and_white():
        return Verdict.CLASSES
    never_recur = len(set(numbers)) == len(numbers) >= CROWD and max(counts) > 1
    is_crowded = np.mean(counts) >= FEW and len(values) >= CROWD
    # As many objects in each mask, as in a tray of parts, but no number keeps its look or place.
    is_shuffled = gapless >= COUNTED_SHARE and len(masks) >= FEW
    is_shuffled &= np.mean(counts) >= FEW or _are_things_of_one_kind(regions)
    is_open = never_recur or is_crowded or is_shuffled or (is_counted and len(masks) >= CROWD)
    return Verdict.OPEN if is_open else Verdict.CLASSES


def _are_things_of_one_kind(regions: list[Region]) -> bool:
    """Whether they stand out from the background, and no trait tells one number from another."""
    if np.median([region.contrast for region in regions]) < LEAST_CONTRAST:
        return False
    numbers = np.array([region.value for region in regions])
    traits = np.stack([[*region.look, *region.form] for region in regions])
    return not any(_is_steady(numbers, trait[:, None]) for trait in traits.T)


def _regions(photo: Path, mask: Path, values: set[int], survey: Survey) -> list[Region]:
    """Those of the `values` that the mask has, in rising order."""
    stored = stored_values(mask, survey.by_colour)
    stride = math.ceil(max(stored.shape) / LONGEST_SIDE)
    stored = stored[::stride, ::stride]
    colours = _colours(photo, stored.shape)
    order = np.argsort(stored, axis=None, kind="stable")
    present, starts = np.unique(stored.ravel()[order], return_index=True)
    background = colours[stored == 0].mean(0) if 0 in present else colours.mean((0, 1))
    regions = []
    for value, indices in zip(present.tolist(), np.split(order, starts[1:]), strict=True):
        if value in values:
            rows, columns = np.unravel_index(indices, stored.shape)
            box = stored[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
            place = np.array([rows.mean(), columns.mean()]) / stored.shape
            pixels = colours[rows, columns]
            look = pixels.mean(0)
            contrast = np.abs(look - background).max()
            size, proportion = np.log([len(rows), box.shape[0] / box.shape[1]])
            form = np.array([size, proportion, len(rows) / box.size, pixels.std(0).mean()])
            regions.append(Region(value, _is_whole(box == value), place, look, contrast, form))
    return regions


def _colours(photo: Path, size: tuple[int, ...]) -> np.ndarray:
    try:
        return read_whole(photo, (size[0], size[1])).numpy()
    except UserError:  # it needs --bands or --range, so its look is no evidence
        return np.zeros((*size, 3), np.uint8)


def _is_whole(region: np.ndarray) -> bool:
    labels, _ = cv2.connectedComponents(region.astype(np.uint8))
    has_width = (region[1:, 1:] & region[1:, :-1] & region[:-1, 1:] & region[:-1, :-1]).any()
    return labels == 2 and bool(has_width)  # the region, and what lies around it


def _is_steady(numbers: np.ndarray, features: np.ndarray) -> bool:
    """Whether the rows of `features` that share a number are much more alike than the others."""
    groups = [features[numbers == number] for number in np.unique(numbers)]
    repeats = len(features) - len(groups)
    if repeats < 2:
        return False
    within = sum(np.square(group - group.mean(0)).sum() for group in groups) / repeats
    overall = features.var(0, ddof=1).sum()
    return bool(within < STEADY * overall and not np.isclose(overall, 0))
