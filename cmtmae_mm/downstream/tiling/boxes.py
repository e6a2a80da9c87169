"""Boxes and their masks, from a photo to its tiles and back."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData

from cmtmae_mm.data.labels.objects import decoded, painted
from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.downstream.tiling.merging import Found, merge_tiles
from cmtmae_mm.downstream.tiling.windows import Window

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
