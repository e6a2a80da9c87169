"""Joins the boxes of overlapping tiles, in time linear in their number."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cmtmae_mm.downstream.tiling.windows import Window

EDGE = 0.01  # of a tile's side; a box that ends this near to it may go on
SAME = 0.5  # the IoU of two views of one object, in the part that both tiles show


@dataclass
class Found:
    box: np.ndarray  # in the photo
    label: int
    score: float
    mask: Any  # COCO's run lengths, or None
    is_cut: bool = False
    merged_into: "Found | None" = None

    @property
    def whole(self) -> "Found":
        return self.merged_into.whole if self.merged_into else self


def merge_tiles(rows: list[list[Window]], found: dict[Window, list[Found]]) -> list[Found]:
    """Of two views of an object, the whole or surer one stays. Two cut views are joined."""
    photo = np.array([0, 0, *rows[-1][-1][2:]])
    for window, own in found.items():
        sides = np.tile(np.subtract(window[2:], window[:2]), 2)
        for each in own:
            each.is_cut = bool(((abs(each.box - window) < EDGE * sides) & (window != photo)).any())
    pairs = [
        pair
        for y, row in enumerate(rows)
        for x, window in enumerate(row)
        for other in (
            *row[x + 1 : x + 3],
            *(w for r in rows[y + 1 : y + 3] for w in r[max(0, x - 2) : x + 3]),
        )
        for pair in _same_objects(window, other, found)
    ]
    for first, second in pairs:
        if first.whole is not second.whole:
            _merge(*sorted((first.whole, second.whole), key=lambda f: (f.is_cut, -f.score)))
    return [each for own in found.values() for each in own if not each.merged_into]


def _same_objects(
    a: Window, b: Window, found: dict[Window, list[Found]]
) -> list[tuple[Found, Found]]:
    low, high = np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:])
    if (low >= high).any() or not (found[a] and found[b]):
        return []
    first, second = (
        np.stack([f.box for f in found[w]]).clip(np.tile(low, 2), np.tile(high, 2)) for w in (a, b)
    )
    first = first[:, None]
    shared = (
        (np.minimum(first, second)[..., 2:] - np.maximum(first, second)[..., :2]).clip(0).prod(-1)
    )
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second)]
    ious = shared / (areas[0] + areas[1] - shared).clip(1e-6)
    ious *= np.equal.outer(*([each.label for each in found[w]] for w in (a, b)))
    # Each view has one partner at most, so that neighbours are not chained together.
    pairs = []
    while ious.max() > SAME:
        i, j = np.unravel_index(ious.argmax(), ious.shape)
        pairs.append((found[a][i], found[b][j]))
        ious[i], ious[:, j] = 0, 0
    return pairs


def _merge(kept: Found, other: Found) -> None:
    other.merged_into, kept.score = kept, max(kept.score, other.score)
    if kept.is_cut:
        kept.box = np.append(
            np.minimum(kept.box, other.box)[:2], np.maximum(kept.box, other.box)[2:]
        )
        if kept.mask:
            from pycocotools.mask import merge

            kept.mask = merge([kept.mask, other.mask])
