"""Tells a wide scene from a photo that merely has more pixels than those of training.

Shrunk to the model's input, a scene loses its objects. Cut into tiles, the other loses its large
ones. The size cannot tell them apart, so the model looks at both.
"""

import math
from itertools import chain
from random import Random

import numpy as np

from cmtmae_mm.tasks.tiles import NOTHING, Findings, Rectangle

FAR_LARGER = 2  # along a side
# Mean scores in the whole photo: below the first every tile may be tried, and from the second none.
UNSURE, BEYOND_DOUBT = 0.5, 0.9
# The area that only the tiles find, over the area that the whole photo gave: above the first they
# win if they are surer, and above the second in any case.
MUCH_MORE, FAR_MORE = 0.5, 1
SMEARED = 2  # an object's area in the whole photo, over its area in a tile
MOST_PROBES, ENOUGH_WITH_FINDINGS = 12, 4  # tiles


def is_far_larger(photo: tuple[int, int], usual: tuple[int, int]) -> bool:
    """Whether any side is far larger, whichever way up the two are."""
    sides = zip(sorted(photo), sorted(usual), strict=True)
    return any(side >= FAR_LARGER * usual_side for side, usual_side in sides)


def may_be_scene(photo: tuple[int, int], usual: tuple[int, int], whole: Findings) -> bool:
    """A photo that merely has another shape is no scene, nor is one that the model is sure of."""
    return math.prod(photo) >= FAR_LARGER**2 * math.prod(usual) and whole.sureness < BEYOND_DOUBT


class SceneProbe:
    """Compares what some tiles show with what the whole photo did.

    A few tiles settle it, unless the whole photo showed little: a scene may hold one object.
    """

    def __init__(self, whole: Findings, rows: list[list[Rectangle]]) -> None:
        self._whole = whole
        self._last_tile = rows[-1][-1]
        self._scores: list[np.ndarray] = []  # of each tile that found something
        self._probed_area = 0
        self._missed_area = 0  # by the whole photo
        self.tiles = list(chain(*rows))  # those to try, in this order
        Random(0).shuffle(self.tiles)
        self.tile_to_check = self._tile_on_small_finding()
        if whole.sureness >= UNSURE:
            del self.tiles[MOST_PROBES:]

    def _tile_on_small_finding(self) -> Rectangle | None:
        """Returns the tile with most of the whole photo's findings, if they would all fit one."""
        found_area = self._whole.found_share * self._last_tile.bottom * self._last_tile.right
        if not 0 < found_area < self._last_tile.height * self._last_tile.width:
            return None
        return max(self.tiles, key=self._area_found_under)

    def was_smeared(self, tile: Rectangle, findings: Findings) -> bool:
        """Whether the tile is surer of an object that the whole photo drew far too large."""
        area = np.sum(findings.labels != NOTHING)
        is_surer = findings.sureness > self._whole.sureness
        return bool(is_surer and self._area_found_under(tile) > SMEARED * area)

    def add(self, tile: Rectangle, findings: Findings) -> None:
        before = self._whole_labels_under(tile)
        is_found = findings.labels != NOTHING
        self._probed_area += before.size
        self._missed_area += int(np.sum(is_found & (findings.labels != before)))
        if is_found.any():
            self._scores.append(findings.scores[is_found])

    @property
    def has_seen_enough(self) -> bool:
        return len(self._scores) == ENOUGH_WITH_FINDINGS

    def tiles_see_more(self) -> bool:
        """Whether the tiles found much that the whole photo missed."""
        if not self._missed_area:
            return False
        are_surer = np.concatenate(self._scores).mean() > self._whole.sureness
        enough = (MUCH_MORE if are_surer else FAR_MORE) * self._whole.found_share
        return bool(self._missed_area / self._probed_area > enough)

    def _area_found_under(self, tile: Rectangle) -> int:
        return int(np.sum(self._whole_labels_under(tile) != NOTHING))

    def _whole_labels_under(self, tile: Rectangle) -> np.ndarray:
        """The whole photo may have been decoded at another size than the tiles'."""
        labels = self._whole.labels
        rows = np.arange(tile.top, tile.bottom) * labels.shape[0] // self._last_tile.bottom
        columns = np.arange(tile.left, tile.right) * labels.shape[1] // self._last_tile.right
        return labels[np.ix_(rows, columns)]
