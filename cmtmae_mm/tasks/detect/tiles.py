"""Boxes and their masks, from a photo to its tiles and back."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData

from cmtmae_mm.labels.objects import decoded, painted
from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.tasks.tiles import Window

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


FEWEST_SEEN = 0.3  # of a box; less of it is neither an object nor background


def instances_by_tile(sample: Sample, tiles: list[Window]) -> dict[Window, list[dict]]:
    """Each tile's objects. Only those that touch it are looked at, of what may be thousands."""
    instances = sample["instances"]
    boxes = np.reshape([instance["bbox"] for instance in instances], (-1, 4))
    by_tile = {}
    for tile in tiles:
        touches = ((boxes[:, :2] < tile[2:]) & (boxes[:, 2:] > tile[:2])).all(1)
        near = [instances[index] for index in np.flatnonzero(touches)]
        by_tile[tile] = instances_in(sample | {"instances": near}, tile)
    return by_tile


def instances_in(sample: Sample, tile: Window) -> list[dict]:
    corner, kept = np.tile(tile[:2], 2), []
    for instance in sample["instances"]:
        box = np.clip(instance["bbox"], corner, np.tile(tile[2:], 2))
        if (sides := box[2:] - box[:2]).min() < 1:
            continue
        is_sliver = (
            sides.prod()
            < FEWEST_SEEN * np.subtract(instance["bbox"][2:], instance["bbox"][:2]).prod()
        )
        own = {
            "bbox": (box - corner).tolist(),
            "ignore_flag": int(instance["ignore_flag"] or is_sliver),
        }
        kept.append(
            instance
            | own
            | ({"mask": _mask_in(instance["mask"], tile)} if "mask" in instance else {})
        )
    return kept


def _mask_in(mask: Any, tile: Window) -> Any:
    if isinstance(mask, list):
        return [(np.reshape(polygon, (-1, 2)) - tile[:2]).ravel().tolist() for polygon in mask]
    patch = tile.of(decoded(mask))
    return painted("", patch, 0, 0, patch.shape[::-1]).mask


def stitch_boxes(rows: list[list[Window]], run: Callable[[Window], Any]) -> Any:
    """Masks stay in run lengths, as `runs`."""
    by_tile = {}
    for tile in chain(*rows):
        by_tile[tile] = _found_in((sample := run(tile)).pred_instances, tile, rows[-1][-1][2:])
    found = sorted(merge_tiles(rows, by_tile), key=lambda each: -each.score)
    instances = InstanceData(
        bboxes=torch.tensor(np.array([each.box for each in found])).float().view(-1, 4),
        labels=torch.tensor([each.label for each in found]).long(),
        scores=torch.tensor([each.score for each in found]),
    )
    if "masks" in sample.pred_instances:
        instances.runs = np.array([each.mask for each in found], object)
    return type(sample)(pred_instances=instances)


def _found_in(instances: Any, tile: Window, size: tuple[int, int]) -> list[Found]:
    """A tile's predictions, in a photo of this width and height."""
    from pycocotools.mask import frPyObjects

    masks: list = [None] * len(instances)
    if "masks" in instances:
        runs = (
            painted("", mask.numpy(), tile.left, tile.top, size).mask for mask in instances.masks
        )
        masks = [frPyObjects(own, size[1], size[0]) for own in runs]
    boxes = instances.bboxes.numpy() + np.tile(tile[:2], 2)
    return list(map(Found, boxes, instances.labels.tolist(), instances.scores.tolist(), masks))
