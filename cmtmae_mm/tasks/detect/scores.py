"""The scores of boxes and their masks, which equal those of pycocotools."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.labels.boxes import has_masks
from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.runtime.collector import collector_paused
from cmtmae_mm.tasks.detect.matching import (
    UNMATCHED,
    Objects,
    Overlaps,
    box_overlaps,
    indices_by,
    mask_overlaps,
    match_objects,
)
from cmtmae_mm.tasks.scores import TaskScores, ThresholdCounts, mean_ratio, percent, resamples

SURE = 0.5  # the least score of a box that is drawn, or counted in the confusion matrix
MOST_COUNTED = 100
IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)  # at which COCO reads the precision
VALUES_AT_ONCE = 2**16  # which a core's cache holds


@collector_paused()  # the index of a crowded photo would set it off again and again
def score_objects(found: Objects, samples: Sequence[Sample], classes: list[str]) -> TaskScores:
    scorer = BoxScorer(_true_objects(samples), samples, len(classes))
    boxes = scorer.judge_boxes(found)
    precision = scorer.precision(boxes)
    figures = _averages(precision)
    if has_masks(list(samples)) and any(found.masks):
        figures["mask_ap"] = _averages(scorer.precision(scorer.judge_masks(found)))["ap"]
    figures["per_class"] = {
        name: {"boxes": int(scorer.counts[:, label].sum()), **_averages(precision[:, label])}
        for label, name in enumerate(classes)
    }
    figures["thresholds"] = scorer.thresholds(boxes, classes)
    confusion, wrongness = scorer.mistakes(found.where(found.scores >= SURE))
    return TaskScores(figures, wrongness, confusion, scorer.resampled(boxes))


def as_coco(photo: int, label: int, box: list[float], mask: Any, **more: Any) -> dict[str, Any]:
    """Returns an object as an entry of COCO's files."""
    left, top, right, bottom = box
    shape = {"bbox": [left, top, right - left, bottom - top], "segmentation": mask}
    return {"image_id": photo, "category_id": label, **shape, **more}


def _true_objects(samples: Sequence[Sample]) -> Objects:
    return Objects.of(
        as_coco(
            photo=number,
            label=instance["bbox_label"],
            box=instance["bbox"],
            mask=instance.get("mask"),
            iscrowd=instance["ignore_flag"],
        )
        for number, sample in enumerate(samples)
        for instance in sample["instances"]
    )


def _averages(precision: np.ndarray) -> dict[str, Any]:
    """Returns AP50 and AP over the classes that have objects, from a row for each of IOUS."""
    if np.isnan(precision).all():
        return {"ap50": None, "ap": None}
    return {"ap50": percent(np.nanmean(precision[0])), "ap": percent(np.nanmean(precision))}


class Judged(NamedTuple):
    found: Objects  # those that count, from the surest on
    is_right: np.ndarray  # for each of IOUS, and each of them
    in_crowd: np.ndarray  # likewise; such an object is neither right nor wrong


class BoxScorer:
    """Compares found objects with the true ones of some photos."""

    def __init__(self, truth: Objects, photos: Sequence[Sample], classes: int) -> None:
        self.truth = truth.surest_first()
        self.photos = photos
        self.classes = classes
        self.counts = np.zeros((len(photos), classes), int)  # of the true objects, without crowds
        np.add.at(self.counts, (truth.photos, truth.labels), ~truth.is_crowd)

    def judge_boxes(self, found: Objects) -> Judged:
        found = self._counted(found)
        return self._judge(found, box_overlaps(found, self.truth))

    def judge_masks(self, found: Objects) -> Judged:
        found = self._counted(found)
        masks = np.fromiter(map(self._run_lengths, self.truth.masks, self.truth.photos), object)
        return self._judge(found, mask_overlaps(found, self.truth._replace(masks=masks)))

    def precision(self, judged: Judged) -> np.ndarray:
        """Returns the AP for each of IOUS and each class. It is NaN for one without objects."""
        return self._weighted_precision(judged, np.ones((1, len(self.photos))))[0]

    def resampled(self, judged: Judged) -> dict[str, np.ndarray]:
        """Returns AP50 and AP in each resample of the photos."""
        # A few photos, which may be large scenes, have few different resamples.
        different, places = np.unique(resamples(len(self.photos)), axis=0, return_inverse=True)
        precision = self._weighted_precision(judged, different)[places.ravel()]
        present = np.isfinite(precision[:, 0])
        return {
            "ap50": mean_ratio(precision[:, 0], present),
            "ap": mean_ratio(precision.mean(1), present),
        }

    def thresholds(self, judged: Judged, classes: list[str]) -> dict[str, Any]:
        """Returns precision and recall against the threshold, at an IoU of a half."""
        kept = ~judged.in_crowd[0]
        counts = ThresholdCounts(classes)
        counts.truths += self.counts.sum(0)
        counts.add(judged.found.labels[kept], judged.found.scores[kept], judged.is_right[0, kept])
        return counts.figures()

    def mistakes(self, found: Objects) -> tuple[Tensor, dict[int, float]]:
        """Returns the confusion matrix and each photo's mistakes. Boxes of any class may match."""
        found, truth = found.surest_first(), self.truth
        nothing = self.classes  # the last row and column
        overlaps = box_overlaps(found, truth)
        (matches,) = match_objects(overlaps, len(found.labels), truth.is_crowd, IOUS[:1])
        matched_labels = np.append(truth.labels, nothing)[matches]  # UNMATCHED takes the last
        counted = ~np.isin(matches, np.flatnonzero(truth.is_crowd))
        missed = truth.where(np.setdiff1d(np.flatnonzero(~truth.is_crowd), matches))

        photos = np.append(found.photos[counted], missed.photos)
        true = np.append(matched_labels[counted], missed.labels)
        predicted = np.append(found.labels[counted], np.full_like(missed.labels, nothing))
        confusion = np.zeros((nothing + 1, nothing + 1), np.int64)
        np.add.at(confusion, (true, predicted), 1)
        mistakes = np.bincount(photos, true != predicted)
        return torch.from_numpy(confusion), dict(enumerate(mistakes.tolist()))

    def _counted(self, found: Objects) -> Objects:
        """COCO counts 100 boxes of a class in a photo. Where the labels have more, all count."""

        def by_photo_and_class(objects: Objects) -> list[np.ndarray]:
            return list(indices_by(objects.photos * self.classes + objects.labels).values())

        found = found.surest_first()
        if any(len(group) > MOST_COUNTED for group in by_photo_and_class(self.truth)):
            return found
        is_kept = np.ones(len(found.labels), bool)
        for group in by_photo_and_class(found):
            is_kept[group[MOST_COUNTED:]] = False
        return found.where(is_kept)

    def _judge(self, found: Objects, overlaps: Overlaps) -> Judged:
        truth = self.truth
        overlaps = overlaps.where(found.labels[overlaps.found] == truth.labels[overlaps.true])
        matches = match_objects(overlaps, len(found.labels), truth.is_crowd, IOUS)
        in_crowd = np.isin(matches, np.flatnonzero(truth.is_crowd))
        return Judged(found, (matches != UNMATCHED) & ~in_crowd, in_crowd)

    def _weighted_precision(self, judged: Judged, weights: np.ndarray) -> np.ndarray:
        """As `precision`, for each row of `weights`, which says how often each photo counts."""
        precision = np.full((len(weights), len(IOUS), self.classes), np.nan)
        truths = weights @ self.counts
        for label in np.flatnonzero(self.counts.any(0)):
            for level in range(len(IOUS)):
                kept = (judged.found.labels == label) & ~judged.in_crowd[level]
                precision[:, level, label] = _coco_precision(
                    judged.is_right[level, kept],
                    judged.found.photos[kept],
                    weights,
                    truths[:, label],
                )
        return precision

    def _run_lengths(self, mask: Any, photo_number: int) -> dict[str, Any]:
        from pycocotools.mask import frPyObjects, merge

        photo = self.photos[photo_number]
        if isinstance(mask, list):
            return merge(frPyObjects(mask, photo["height"], photo["width"]))
        if isinstance(mask["counts"], list):
            return frPyObjects(mask, photo["height"], photo["width"])
        return mask


def _coco_precision(
    is_right: np.ndarray, photos: np.ndarray, weights: np.ndarray, truths: np.ndarray
) -> np.ndarray:
    """Returns COCO's AP of boxes, which are given from the surest on, for each row of `weights`.

    Args:
        is_right, photos: Whether each box is right, and which photo it is in.
        weights, truths: How often each photo counts, and how many true boxes that makes.
    """
    averages = np.full(len(weights), np.nan)
    rows_at_once = max(1, VALUES_AT_ONCE // max(1, len(is_right)))
    for start in range(0, len(weights), rows_at_once):
        rows = slice(start, start + rows_at_once)
        counted = weights[rows].take(photos, 1)
        # The precision peaks at the right boxes, so the others need no column.
        hits = np.cumsum(counted.compress(is_right, 1), 1, float)
        precision = hits / np.cumsum(counted, 1, float).compress(is_right, 1).clip(1)
        best = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        best = np.pad(best, ((0, 0), (0, 1)))  # for a recall that is never reached
        for row, total in enumerate(truths[rows]):
            if total:
                places = np.searchsorted(hits[row] / total, RECALLS)
                averages[start + row] = best[row, places].mean()
    return averages
