"""Tells a wide scene from a photo that merely has more pixels than those of training.

Shrunk to the model's input, a scene loses its objects. Cut into tiles, the other loses its large
ones. The size cannot tell them apart, so the model looks at both.
"""

import math
from collections.abc import Callable
from itertools import chain
from random import Random
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.tasks.tiles import Size, Window

FAR_LARGER = 2  # along a side
FOUND = 0.25  # the least score of a box that counts as found
# Mean scores in the whole photo: below the first every tile may be tried, and from the second none.
UNSURE, BEYOND_DOUBT = 0.5, 0.9
# The area that only the tiles find, over the area that the whole photo gave: above the first they
# win if they are surer, and above the second in any case.
MUCH_MORE, FAR_MORE = 0.5, 1
MOST_PROBES, ENOUGH_WITH_FINDINGS = 12, 4  # tiles
NOTHING = -1
ANY_OBJECT = 0  # a box's class is left aside, since a tile often misnames a part of an object


class Findings(NamedTuple):
    """What a detector or a segmenter found at each pixel."""

    labels: np.ndarray  # NOTHING for the background
    scores: np.ndarray

    @property
    def sureness(self) -> float:
        """The mean score of what was found, or zero."""
        found = self.scores[self.labels != NOTHING]
        return float(found.mean()) if found.size else 0.0


def is_far_larger(photo: Size, usual: Size) -> bool:
    """Whether any side is, whichever way up the two are."""
    sides = zip(sorted(photo), sorted(usual), strict=True)
    return any(side >= FAR_LARGER * usual_side for side, usual_side in sides)


def may_be_scene(photo: Size, usual: Size) -> bool:
    """A photo that merely has another shape is none."""
    return math.prod(photo) >= FAR_LARGER**2 * math.prod(usual)


def findings_in(sample: Any, size: tuple[int, ...]) -> Findings:
    """From the model's data sample for a picture of this height and width."""
    if "seg_logits" in sample:
        scores, labels = (each.numpy() for each in sample.seg_logits.data.float().softmax(0).max(0))
        return Findings(np.where(labels > 0, labels, NOTHING), scores)
    labels, scores = np.full(size, NOTHING), np.zeros(size, np.float32)
    boxes = sample.pred_instances[sample.pred_instances.scores >= FOUND]
    for index in boxes.scores.argsort().tolist():  # the surest is painted last
        box = Window(*boxes.bboxes[index].round().int().tolist())
        box.of(labels)[:] = ANY_OBJECT
        box.of(scores)[:] = float(boxes.scores[index])
    return Findings(labels, scores)


def tiles_see_more(whole: Findings, rows: list[list[Window]], run: Callable[[Window], Any]) -> bool:
    """Whether the tiles find much that the whole photo missed.

    A few tiles settle it, unless the whole photo showed little: a scene may hold one object.
    """
    tiles = list(chain(*rows))
    size = tiles[-1].bottom, tiles[-1].right
    Random(0).shuffle(tiles)
    scores, missed_area, probed_area = [], 0, 0
    for tile in tiles if whole.sureness < UNSURE else tiles[:MOST_PROBES]:
        before = _part(whole.labels, tile, size)
        seen = findings_in(run(tile), before.shape)
        is_found = seen.labels != NOTHING
        probed_area += before.size
        missed_area += int(np.sum(is_found & (seen.labels != before)))
        if is_found.any():
            scores.append(seen.scores[is_found])
        if len(scores) == ENOUGH_WITH_FINDINGS:
            break
    if not missed_area:
        return False
    are_surer = np.concatenate(scores).mean() > whole.sureness
    found_share = np.mean(whole.labels != NOTHING)
    return bool(missed_area / probed_area > (MUCH_MORE if are_surer else FAR_MORE) * found_share)


def _part(labels: np.ndarray, tile: Window, size: Size) -> np.ndarray:
    """The labels under a tile, once they are stretched to this height and width."""
    rows = np.arange(tile.top, tile.bottom) * labels.shape[0] // size[0]
    columns = np.arange(tile.left, tile.right) * labels.shape[1] // size[1]
    return labels[np.ix_(rows, columns)]
