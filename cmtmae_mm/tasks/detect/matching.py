"""Matches found objects to true ones by COCO's rules.

pycocotools compares all pairs in a photo. Here an index gives only those that lie close enough to
match, so the time grows with the number of objects and not with its square.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

UNMATCHED = -1
LEAST_IOU = 0.5
SLACK = 1e-6  # in pixels, against rounding


class Objects(NamedTuple):
    """Found or true objects, with a row for each."""

    photos: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray  # left, top, width and height
    masks: np.ndarray  # COCO's polygons or run lengths, or None
    scores: np.ndarray
    is_crowd: np.ndarray

    @classmethod
    def of(cls, entries: Iterable[dict[str, Any]]) -> "Objects":
        """Reads entries as COCO's files have them."""
        numbers: list[float] = []
        masks = []
        for entry in entries:
            numbers += entry["image_id"], entry["category_id"], *entry["bbox"]
            numbers += entry.get("score", 1), entry.get("iscrowd", 0)
            masks.append(entry["segmentation"])
        table = np.array(numbers, float).reshape(-1, 8)
        return cls(
            photos=table[:, 0].astype(int),
            labels=table[:, 1].astype(int),
            boxes=table[:, 2:6],
            masks=np.fromiter(masks, object),
            scores=table[:, 6],
            is_crowd=table[:, 7].astype(bool),
        )

    def where(self, chosen: np.ndarray) -> "Objects":
        return Objects._make(column[chosen] for column in self)

    def surest_first(self) -> "Objects":
        """Equal scores come in pycocotools' order."""
        return self.where(np.lexsort((self.labels, self.photos, -self.scores)))


class Overlaps(NamedTuple):
    """Pairs of a found and a true object in one photo, by their indices."""

    found: np.ndarray
    true: np.ndarray
    ious: np.ndarray  # with a crowd, the share of the found object that lies in it

    def where(self, chosen: np.ndarray) -> "Overlaps":
        return Overlaps._make(column[chosen] for column in self)


def box_overlaps(found: Objects, truth: Objects) -> Overlaps:
    """Returns all pairs whose boxes reach LEAST_IOU."""
    rows, columns = _touching(_cores(found), _cores(truth))

    first, second = found.boxes[rows], truth.boxes[columns]
    starts = np.maximum(first[:, :2], second[:, :2])
    ends = np.minimum(first[:, :2] + first[:, 2:], second[:, :2] + second[:, 2:])
    shared = (ends - starts).clip(0).prod(1)
    found_area, true_area = first[:, 2:].prod(1), second[:, 2:].prod(1)
    union = np.where(truth.is_crowd[columns], found_area, found_area + true_area - shared)
    ious = np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)
    return Overlaps(rows, columns, ious).where(ious >= LEAST_IOU)


def _cores(objects: Objects) -> Objects:
    """Returns the middle thirds of the boxes, which touch wherever the IoU reaches a half.

    A crowd stays whole, since any object within it matches.
    """
    corners, sizes = objects.boxes[:, :2], objects.boxes[:, 2:]
    margins = np.where(objects.is_crowd[:, None], 0, sizes / 3) - SLACK
    return objects._replace(boxes=np.hstack([corners + margins, sizes - 2 * margins]))


def mask_overlaps(found: Objects, truth: Objects) -> Overlaps:
    """Returns all pairs whose masks, which are compressed run lengths, reach LEAST_IOU."""
    from pycocotools.mask import iou, toBbox

    def around_masks(objects: Objects) -> Objects:
        return objects._replace(boxes=np.reshape(list(map(toBbox, objects.masks)), (-1, 4)))

    def iou_of(row: int, column: int) -> float:
        return iou([found.masks[row]], [truth.masks[column]], [truth.is_crowd[column]])[0, 0]

    rows, columns = _touching(around_masks(found), around_masks(truth))
    ious = np.array(list(map(iou_of, rows, columns)))
    return Overlaps(rows, columns, ious).where(ious >= LEAST_IOU)


def match_objects(
    overlaps: Overlaps, count: int, is_crowd: np.ndarray, least_ious: Iterable[float]
) -> np.ndarray:
    """Returns, for each least IoU, the true object of each of `count` found ones, surest first.

    Each takes the free object that it overlaps most, and of equals the last. Failing that it takes
    a crowd, which any number may share.
    """
    found, true, ious = overlaps
    ranked = overlaps.where(np.lexsort((-true, -ious, is_crowd[true], found)))
    candidates = (ranked.where(ranked.ious >= least) for least in least_ious)
    return np.stack([_first_free(pairs, count, is_crowd) for pairs in candidates])


def _first_free(ranked: Overlaps, count: int, is_crowd: np.ndarray) -> np.ndarray:
    matches = [UNMATCHED] * count
    is_free = [True] * len(is_crowd)
    stays_free = is_crowd.tolist()
    for found_index, true_index in zip(ranked.found.tolist(), ranked.true.tolist(), strict=True):
        if matches[found_index] == UNMATCHED and is_free[true_index]:
            matches[found_index] = true_index
            is_free[true_index] = stays_free[true_index]
    return np.array(matches, int)


def _touching(found: Objects, truth: Objects) -> np.ndarray:
    """Returns the indices, as two rows, of the pairs in one photo whose boxes touch."""
    import shapely

    def shapes(boxes: np.ndarray) -> np.ndarray:
        left, top, width, height = boxes.T
        return shapely.box(left, top, left + width, top + height)

    pairs = [np.empty((2, 0), int)]
    true_indices = indices_by(truth.photos)
    for photo, rows in indices_by(found.photos).items():
        if photo in true_indices:
            columns = true_indices[photo]
            hits = shapely.STRtree(shapes(truth.boxes[columns])).query(shapes(found.boxes[rows]))
            pairs.append(np.stack([rows[hits[0]], columns[hits[1]]]))
    return np.hstack(pairs)


def indices_by(keys: np.ndarray) -> dict[int, np.ndarray]:
    """Returns where each key occurs, in rising order."""
    order = np.argsort(keys, kind="stable")
    different, starts = np.unique(keys[order], return_index=True)
    return dict(zip(different.tolist(), np.split(order, starts)[1:], strict=True))
