"""The scores of boxes and their masks, which equal those of pycocotools."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.tasks.detect.matching import (
    UNMATCHED,
    Objects,
    Overlaps,
    box_overlaps,
    indices_by,
    mask_overlaps,
    match,
)
from cmtmae_mm.tasks.scores import ThresholdCounts, coco_precision, mean_ratio, resamples

MOST_COUNTED = 100
IOUS = np.linspace(0.5, 0.95, 10)


class Judged(NamedTuple):
    found: Objects  # those that count, from the surest on
    is_right: np.ndarray  # for each of IOUS, and each of them
    in_crowd: np.ndarray  # likewise; such an object is neither right nor wrong


class BoxScorer:
    def __init__(self, truth: Objects, photos: Sequence[Sample], classes: int) -> None:
        self.truth, self.photos, self.classes = truth.surest_first(), photos, classes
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
        """The AP of each of IOUS and each class, which is NaN for a class without objects."""
        return self._weighted_precision(judged, np.ones((1, len(self.photos))))[0]

    def resampled(self, judged: Judged) -> dict[str, np.ndarray]:
        """AP50 and AP in each resample of the photos."""
        # A few photos, which may be large scenes, have few different resamples.
        different, places = np.unique(resamples(len(self.photos)), axis=0, return_inverse=True)
        precision = self._weighted_precision(judged, different)[places.ravel()]
        present = np.isfinite(precision[:, 0])
        return {
            "ap50": mean_ratio(precision[:, 0], present),
            "ap": mean_ratio(precision.mean(1), present),
        }

    def thresholds(self, judged: Judged, classes: list[str]) -> dict[str, Any]:
        """Precision and recall against the threshold, at an IoU of a half."""
        counts, kept = ThresholdCounts(classes), ~judged.in_crowd[0]
        counts.truths += self.counts.sum(0)
        counts.add(judged.found.labels[kept], judged.found.scores[kept], judged.is_right[0, kept])
        return counts.figures()

    def mistakes(self, found: Objects) -> tuple[Tensor, dict[int, float]]:
        """The confusion matrix and each photo's errors, at an IoU of a half and of any class."""
        found, truth, nothing = found.surest_first(), self.truth, self.classes
        (matches,) = match(box_overlaps(found, truth), len(found.labels), truth.is_crowd, IOUS[:1])
        matched_labels = np.append(truth.labels, nothing)[matches]  # UNMATCHED takes the last
        counted = ~np.isin(matches, np.flatnonzero(truth.is_crowd))
        missed = truth.where(np.setdiff1d(np.flatnonzero(~truth.is_crowd), matches))

        photos = np.append(found.photos[counted], missed.photos)
        true = np.append(matched_labels[counted], missed.labels)
        predicted = np.append(found.labels[counted], np.full_like(missed.labels, nothing))
        confusion = np.zeros((nothing + 1, nothing + 1), np.int64)
        np.add.at(confusion, (true, predicted), 1)
        errors = np.bincount(photos, true != predicted)
        return torch.from_numpy(confusion), dict(enumerate(errors.tolist()))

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
        truth, count = self.truth, len(found.labels)
        overlaps = overlaps.where(found.labels[overlaps.found] == truth.labels[overlaps.true])
        matches = match(overlaps, count, truth.is_crowd, IOUS)
        in_crowd = np.isin(matches, np.flatnonzero(truth.is_crowd))
        return Judged(found, (matches != UNMATCHED) & ~in_crowd, in_crowd)

    def _weighted_precision(self, judged: Judged, weights: np.ndarray) -> np.ndarray:
        """As `precision`, for each row of `weights`, which says how often each photo counts."""
        precision = np.full((len(weights), len(IOUS), self.classes), np.nan)
        truths = weights @ self.counts
        for label in np.flatnonzero(self.counts.any(0)):
            for level in range(len(IOUS)):
                kept = (judged.found.labels == label) & ~judged.in_crowd[level]
                precision[:, level, label] = coco_precision(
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


def as_coco(photo: int, label: int, box: list[float], mask: Any, **more: Any) -> dict[str, Any]:
    left, top, right, bottom = box
    shape = {"bbox": [left, top, right - left, bottom - top], "segmentation": mask}
    return {"image_id": photo, "category_id": label, **shape, **more}
