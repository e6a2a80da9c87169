"""Decides whether masks' values are classes, or number objects as StarDist's and Cellpose's do."""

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
from cmtmae_mm.labels.samples import IGNORED, Sample

MASKS_EXAMINED = 24
LONGEST_EXAMINED_SIDE = 2048
ONE_PIECE_SHARE = 0.8  # of the objects, at least, are in one piece
GAPLESS_SHARE = 0.9  # of the masks, at least, count their objects from 1 without a gap
# Fewer objects, values or masks than these are weak evidence.
SEVERAL = 5
MANY = 10
STEADY_SHARE = 0.25  # a class's variance in place or colour, as a share of that of all the values
OBJECT_CONTRAST = 10  # in levels of 255, for a region to stand out from the background


class ValueKind(Enum):
    CLASSES = auto()
    OBJECTS = auto()
    UNCLEAR = auto()


class _Region(NamedTuple):
    """All the pixels of one value in one mask."""

    value: int
    is_one_piece: bool  # and more than a line
    centre: np.ndarray  # as shares of the sides
    colour: np.ndarray  # the photo's mean there
    contrast: float  # how far that lies from the background's
    form: np.ndarray  # its size, proportion, share of its box, and the spread of its colours


def classes_or_objects(survey: Survey, samples: Sequence[Sample]) -> ValueKind:
    """Judges a few of the masks with their photos.

    An object is one piece, and its number says nothing of it: each mask counts from 1, or no
    number comes twice. A class may be one piece too, but keeps its colour or its place.
    """
    values = survey.pixels.keys() - {0, IGNORED} - survey.no_data_in.keys()
    if 0 not in survey.pixels or len(values) < 3 or survey.jpeg:
        return ValueKind.CLASSES

    examined = samples[:: math.ceil(len(samples) / MASKS_EXAMINED)]
    masks = [_regions_of(sample, values, survey.by_colour) for sample in examined]
    masks = [mask for mask in masks if mask]
    regions = [region for mask in masks for region in mask]
    if not regions or np.mean([region.is_one_piece for region in regions]) < ONE_PIECE_SHARE:
        return ValueKind.CLASSES
    if len(values) > IGNORED:
        return ValueKind.OBJECTS
    if _is_steady(regions, np.stack([region.colour for region in regions])):
        return ValueKind.CLASSES

    keep_places = _is_steady(regions, np.stack([region.centre for region in regions]))
    counts = [len(mask) for mask in masks]
    are_gapless = np.mean([mask[-1].value == len(mask) for mask in masks]) >= GAPLESS_SHARE
    are_counted = are_gapless and len(set(counts)) >= 3
    if are_counted and max(counts) >= SEVERAL:
        return ValueKind.UNCLEAR if keep_places else ValueKind.OBJECTS
    if keep_places or survey.is_black_and_white():
        return ValueKind.CLASSES

    # Each of the weaker signs of objects leaves the question to the user.
    distinct_values = {region.value for region in regions}
    never_recur = len(distinct_values) == len(regions) and len(regions) >= MANY and max(counts) > 1
    several_per_mask = np.mean(counts) >= SEVERAL
    are_crowded = several_per_mask and len(values) >= MANY
    are_often_counted = are_counted and len(masks) >= MANY
    # As many objects in each mask, as in a tray of parts, but no number keeps its colour or place.
    are_shuffled = (
        are_gapless and len(masks) >= SEVERAL and (several_per_mask or _are_of_one_kind(regions))
    )
    if never_recur or are_crowded or are_often_counted or are_shuffled:
        return ValueKind.UNCLEAR
    return ValueKind.CLASSES


def _are_of_one_kind(regions: list[_Region]) -> bool:
    """Tells whether regions stand out from the background, and no trait tells values apart."""
    if np.median([region.contrast for region in regions]) < OBJECT_CONTRAST:
        return False
    traits = np.stack([np.concatenate([region.colour, region.form]) for region in regions])
    return not any(_is_steady(regions, trait[:, None]) for trait in traits.T)


def _is_steady(regions: list[_Region], features: np.ndarray) -> bool:
    """Tells whether the regions of one value are much more alike in `features` than all are."""
    values = np.array([region.value for region in regions])
    groups = [features[values == value] for value in np.unique(values)]
    degrees_of_freedom = len(features) - len(groups)
    if degrees_of_freedom < 2:
        return False
    squares_within = sum(np.square(group - group.mean(axis=0)).sum() for group in groups)
    variance_within = squares_within / degrees_of_freedom
    variance = features.var(axis=0, ddof=1).sum()
    return bool(variance_within < STEADY_SHARE * variance and not np.isclose(variance, 0))


def _regions_of(sample: Sample, values: set[int], by_colour: bool) -> list[_Region]:
    """Measures those of the `values` that a sample's mask has, in rising order."""
    mask = stored_values(Path(sample["seg_map_path"]), by_colour)
    stride = math.ceil(max(mask.shape) / LONGEST_EXAMINED_SIDE)
    mask = mask[::stride, ::stride]
    height, width = mask.shape
    photo = _read_photo(Path(sample["img_path"]), height, width)

    # One sort groups the pixels by value, where a comparison for each of many values is slow.
    order = np.argsort(mask, axis=None, kind="stable")
    present, starts = np.unique(mask.ravel()[order], return_index=True)
    indices_of = dict(zip(present.tolist(), np.split(order, starts[1:]), strict=True))
    background = photo[mask == 0].mean(axis=0) if 0 in indices_of else photo.mean(axis=(0, 1))

    regions = []
    for value in sorted(indices_of.keys() & values):
        rows, columns = np.unravel_index(indices_of[value], mask.shape)
        box = mask[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        pixels = photo[rows, columns]
        colour = pixels.mean(axis=0)
        area = len(rows)
        log_area, log_proportion = np.log([area, box.shape[0] / box.shape[1]])
        region = _Region(
            value=value,
            is_one_piece=_is_one_piece(box == value),
            centre=np.array([rows.mean() / height, columns.mean() / width]),
            colour=colour,
            contrast=np.abs(colour - background).max(),
            form=np.array([log_area, log_proportion, area / box.size, pixels.std(axis=0).mean()]),
        )
        regions.append(region)
    return regions


def _read_photo(path: Path, height: int, width: int) -> np.ndarray:
    try:
        return read_whole(path, (height, width)).numpy()
    except UserError:  # it needs --bands or --range, so its colours are no evidence
        return np.zeros((height, width, 3), np.uint8)


def _is_one_piece(region: np.ndarray) -> bool:
    components, _ = cv2.connectedComponents(region.astype(np.uint8))
    pieces = components - 1  # what lies around them counts too
    has_square = (region[1:, 1:] & region[1:, :-1] & region[:-1, 1:] & region[:-1, :-1]).any()
    return pieces == 1 and bool(has_square)
