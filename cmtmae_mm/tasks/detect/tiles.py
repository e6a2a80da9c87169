"""Boxes and their masks, from a photo to its tiles and back."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData

from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.labels.shapes import decode_rle, rle_shape
from cmtmae_mm.tasks.predictions import Thresholds
from cmtmae_mm.tasks.tiles import (
    NOTHING,
    Findings,
    ObjectSizes,
    Rectangle,
    Stitcher,
    Tiler,
    tile_sample,
    worth_learning,
)

LEAST_SEEN = 0.3  # of a box; less of it in a tile is neither an object nor background
NEAR_EDGE = 0.01  # of a tile's side; a box that ends this near to the edge may go on
SAME_OBJECT = 0.5  # the IoU of two sightings, in the part that both tiles show
REACH = 2  # a tile overlaps others up to so many rows or columns away
LEAST_FOUND = 0.25  # the score from which a box counts among the findings
ANY_OBJECT = 0  # findings leave the class aside, since a tile often misnames a part of an object


class BoxTiler(Tiler):
    def object_sizes(self, samples: list[Sample]) -> ObjectSizes:
        sides_by_label = defaultdict(list)
        for instance in chain.from_iterable(sample["instances"] for sample in samples):
            if not instance["ignore_flag"]:
                sides_by_label[instance["bbox_label"]].append(_sides(instance["bbox"]))
        usual = [np.median(np.prod(sides, 1)) ** 0.5 for sides in sides_by_label.values()]
        longest = [np.median(np.max(sides, 1)) for sides in sides_by_label.values()]
        small = np.quantile(usual, 0.25, method="lower")
        return ObjectSizes(small=float(small), large=float(max(longest)))

    def cut(self, sample: Sample, tiles: list[Rectangle], folder: Path) -> list[Sample]:
        by_tile = _instances_by_tile(sample["instances"], tiles)
        shows_object = {
            tile: not all(instance["ignore_flag"] for instance in instances)
            for tile, instances in by_tile.items()
        }
        kept = worth_learning(sample, shows_object)
        return [tile_sample(sample, tile) | {"instances": by_tile[tile]} for tile in kept]

    def stitcher(
        self, rows: list[list[Rectangle]], thresholds: Thresholds, keeps_probabilities: bool
    ) -> Stitcher:
        return BoxStitcher(rows)

    def findings(self, data_sample: Any, size: tuple[int, ...]) -> Findings:
        labels = np.full(size, NOTHING)
        scores = np.zeros(size, np.float32)
        instances = data_sample.pred_instances
        instances = instances[instances.scores >= LEAST_FOUND]
        for index in instances.scores.argsort().tolist():  # the surest is painted last
            box = Rectangle._make(instances.bboxes[index].round().int().tolist())
            box.of(labels)[:] = ANY_OBJECT
            box.of(scores)[:] = float(instances.scores[index])
        return Findings(labels, scores)


# From a photo to its tiles.


def _instances_by_tile(
    instances: list[dict], tiles: list[Rectangle]
) -> dict[Rectangle, list[dict]]:
    """Only the objects that touch a tile are looked at, of what may be thousands."""
    boxes = np.reshape([instance["bbox"] for instance in instances], (-1, 4))
    by_tile = {}
    for tile in tiles:
        touches = ((boxes[:, :2] < tile[2:]) & (boxes[:, 2:] > tile[:2])).all(1)
        parts = (_part_in(instances[index], tile) for index in np.flatnonzero(touches))
        by_tile[tile] = [part for part in parts if part]
    return by_tile


def _part_in(instance: dict, tile: Rectangle) -> dict | None:
    """Returns what a tile shows of an object, in the tile's pixels."""
    box = _clipped(instance["bbox"], tile)
    if _sides(box).min() < 1:
        return None
    is_sliver = _sides(box).prod() < LEAST_SEEN * _sides(instance["bbox"]).prod()
    part = instance | {
        "bbox": (box - _offset(tile)).tolist(),
        "ignore_flag": int(instance["ignore_flag"] or is_sliver),
    }
    if "mask" in instance:
        part["mask"] = _mask_in(instance["mask"], tile)
    return part


def _mask_in(mask: Any, tile: Rectangle) -> Any:
    if isinstance(mask, list):
        return [(np.reshape(polygon, (-1, 2)) - tile[:2]).ravel().tolist() for polygon in mask]
    part = tile.of(decode_rle(mask))
    return rle_shape("", part, 0, 0, part.shape[::-1]).mask


def _sides(boxes: Any) -> np.ndarray:
    """Returns the width and height of a box, or of each along the last axis."""
    boxes = np.asarray(boxes)
    return boxes[..., 2:] - boxes[..., :2]


def _clipped(boxes: Any, region: Rectangle) -> np.ndarray:
    return np.clip(boxes, np.tile(region[:2], 2), np.tile(region[2:], 2))


def _offset(tile: Rectangle) -> np.ndarray:
    """Returns what takes a box from the tile's pixels to the photo's."""
    return np.tile(tile[:2], 2)


# From the tiles back to the photo.


@dataclass
class Sighting:
    """An object as one tile shows it, in the photo's pixels."""

    box: np.ndarray
    label: int
    score: float
    mask: Any  # COCO's run lengths, or None
    is_cut: bool  # by an edge of the tile that lies within the photo
    merged_into: "Sighting | None" = None

    @property
    def survivor(self) -> "Sighting":
        return self.merged_into.survivor if self.merged_into else self

    def absorb(self, other: "Sighting") -> None:
        other.merged_into = self
        self.score = max(self.score, other.score)
        if not self.is_cut:
            return
        top_left = np.minimum(self.box[:2], other.box[:2])
        bottom_right = np.maximum(self.box[2:], other.box[2:])
        self.box = np.append(top_left, bottom_right)
        if self.mask:
            from pycocotools.mask import merge

            self.mask = merge([self.mask, other.mask])


class BoxStitcher(Stitcher):
    """Of two sightings of an object, the uncut or surer one stays. Two cut ones are joined.

    Masks stay in run lengths, as the instances' `runs`.
    """

    def __init__(self, rows: list[list[Rectangle]]) -> None:
        self._rows = rows
        self._photo = rows[-1][-1]._replace(left=0, top=0)
        self._sightings: dict[Rectangle, list[Sighting]] = {}
        self._has_masks = False

    def add(self, tile: Rectangle, data_sample: Any) -> None:
        instances = data_sample.pred_instances
        self._has_masks = "masks" in instances
        boxes = instances.bboxes.numpy() + _offset(tile)
        self._sightings[tile] = [
            Sighting(
                box=box,
                label=int(instances.labels[index]),
                score=float(instances.scores[index]),
                mask=self._runs(instances.masks[index].numpy(), tile) if self._has_masks else None,
                is_cut=self._is_cut(box, tile),
            )
            for index, box in enumerate(boxes)
        ]

    def finish(self) -> Any:
        from mmdet.structures import DetDataSample

        objects = sorted(self._merged(), key=lambda sighting: -sighting.score)
        boxes = np.array([sighting.box for sighting in objects])
        instances = InstanceData(
            bboxes=torch.tensor(boxes).float().view(-1, 4),
            labels=torch.tensor([sighting.label for sighting in objects]).long(),
            scores=torch.tensor([sighting.score for sighting in objects]),
        )
        if self._has_masks:
            instances.runs = np.array([sighting.mask for sighting in objects], object)
        return DetDataSample(pred_instances=instances)

    def _runs(self, mask: np.ndarray, tile: Rectangle) -> dict[str, Any]:
        from pycocotools.mask import frPyObjects

        width, height = self._photo.width, self._photo.height
        runs = rle_shape("", mask, tile.left, tile.top, (width, height)).mask
        return frPyObjects(runs, height, width)

    def _is_cut(self, box: np.ndarray, tile: Rectangle) -> bool:
        is_at_edge = abs(box - tile) < NEAR_EDGE * np.tile(_sides(tile), 2)
        is_inner_edge = np.not_equal(tile, self._photo)
        return bool((is_at_edge & is_inner_edge).any())

    def _merged(self) -> list[Sighting]:
        pairs = []  # all are found before any box grows
        for tile, neighbour in _neighbours(self._rows):
            pairs += self._same_objects(tile, neighbour)
        for first, second in pairs:
            survivors = first.survivor, second.survivor
            if survivors[0] is not survivors[1]:
                better, worse = sorted(survivors, key=lambda seen: (seen.is_cut, -seen.score))
                better.absorb(worse)
        sightings = chain.from_iterable(self._sightings.values())
        return [sighting for sighting in sightings if not sighting.merged_into]

    def _same_objects(
        self, tile: Rectangle, neighbour: Rectangle
    ) -> list[tuple[Sighting, Sighting]]:
        firsts, seconds = self._sightings[tile], self._sightings[neighbour]
        shared = Rectangle._make(_clipped(tile, neighbour))
        if not (shared.width and shared.height and firsts and seconds):
            return []
        ious = _ious(
            _clipped([sighting.box for sighting in firsts], shared),
            _clipped([sighting.box for sighting in seconds], shared),
        )
        ious *= np.equal.outer(
            [sighting.label for sighting in firsts], [sighting.label for sighting in seconds]
        )
        # Each sighting has one partner at most, so that objects side by side are not chained.
        pairs = []
        while ious.max() > SAME_OBJECT:
            row, column = np.unravel_index(ious.argmax(), ious.shape)
            pairs.append((firsts[row], seconds[column]))
            ious[row] = ious[:, column] = 0
        return pairs


def _neighbours(rows: list[list[Rectangle]]) -> Iterator[tuple[Rectangle, Rectangle]]:
    """Yields each pair of tiles that may overlap, once."""
    for y, row in enumerate(rows):
        for x, tile in enumerate(row):
            later = row[x + 1 : x + REACH + 1]
            for below in rows[y + 1 : y + REACH + 1]:
                later += below[max(0, x - REACH) : x + REACH + 1]
            for neighbour in later:
                yield tile, neighbour


def _ious(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    firsts = firsts[:, None]
    top_left = np.maximum(firsts[..., :2], seconds[..., :2])
    bottom_right = np.minimum(firsts[..., 2:], seconds[..., 2:])
    shared = (bottom_right - top_left).clip(0).prod(-1)
    union = _sides(firsts).prod(-1) + _sides(seconds).prod(-1) - shared
    return shared / union.clip(1e-6)
