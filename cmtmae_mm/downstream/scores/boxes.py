"""Boxes and their masks, scored by pycocotools."""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmpretrain.evaluation import ConfusionMatrix

from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.downstream.scores.sampling import coco_precision, mean_ratio, resamples
from cmtmae_mm.downstream.scores.thresholds import ThresholdCounts

MOST_COUNTED = 100


@dataclass
class BoxScorer:
    truth: list  # from `as_coco`, like what is found
    photos: Sequence[Sample]
    classes: int

    def evaluated(self, found: list, kind: str) -> Any:
        """COCO counts 100 boxes of a class in a photo. Where the labels have more, all count."""
        crowds = Counter((each["image_id"], each["category_id"]) for each in self.truth)
        is_crowded = max(crowds.values(), default=0) > MOST_COUNTED
        return self._evaluated(
            found, kind, maxDets=[len(found) + 1 if is_crowded else MOST_COUNTED]
        )

    def resampled(self, evaluation: Any, counts: ThresholdCounts) -> dict[str, np.ndarray]:
        """AP50 and AP in each resample of the photos. `counts` gets the boxes at an IoU of 0.5."""
        weights = resamples(photos := len(self.photos))
        precision = np.full((len(weights), len(evaluation.params.iouThrs), self.classes), np.nan)
        for label in range(self.classes):
            if not (own := list(filter(None, evaluation.evalImgs[label * photos :][:photos]))):
                continue
            scores, matches, ignored = (
                np.concatenate([each[key] for each in own], -1)
                for key in ("dtScores", "dtMatches", "dtIgnore")
            )
            places = np.array([each["image_id"] for each in own], int)
            truths = np.array([np.sum(each["gtIgnore"] == 0) for each in own])
            owners = places.repeat([len(each["dtScores"]) for each in own])
            order, counts.truths[label] = np.argsort(-scores, kind="stable"), truths.sum()
            for level, right in enumerate(matches > 0):
                kept = order[ignored[level, order] == 0]
                precision[:, level, label] = coco_precision(
                    right[kept], weights[:, owners[kept]], weights[:, places] @ truths
                )
                if not level:
                    counts.add(np.full(len(kept), label), scores[kept], right[kept])
        present = np.isfinite(precision[:, 0])
        return {
            "ap50": mean_ratio(precision[:, 0], present),
            "ap": mean_ratio(precision.mean(1), present),
        }

    def mistakes(self, found: list) -> tuple[Any, dict]:
        """The confusion matrix and each photo's errors, at an IoU of a half and of any class."""
        nothing = self.classes
        settings = {"useCats": 0, "iouThrs": np.array([0.5]), "maxDets": [len(found) + 1]}
        evaluation = self._evaluated(found, "bbox", **settings)
        pairs, errors = [], {}
        for photo in filter(None, evaluation.evalImgs):
            true, predicted = (
                {0: nothing} | {key: api.anns[key]["category_id"] for key in photo[ids]}
                for api, ids in ((evaluation.cocoGt, "gtIds"), (evaluation.cocoDt, "dtIds"))
            )
            matches = zip(photo["dtIds"], photo["dtMatches"][0], photo["dtIgnore"][0], strict=True)
            own = [(predicted[key], true[match]) for key, match, ignored in matches if not ignored]
            objects = zip(photo["gtIds"], photo["gtMatches"][0], photo["gtIgnore"], strict=True)
            own += [
                (nothing, true[key]) for key, match, ignored in objects if not match and not ignored
            ]
            errors[int(photo["image_id"])] = float(sum(first != second for first, second in own))
            pairs += own
        return ConfusionMatrix.calculate(
            *torch.tensor(pairs).view(-1, 2).long().T, nothing + 1
        ), errors

    def _evaluated(self, found: list, kind: str, **settings: Any) -> Any:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        sets = COCO(), COCO()
        with redirect_stdout(io.StringIO()):
            for api, entries in zip(sets, (self.truth, found), strict=True):
                api.dataset = {
                    "images": [{"id": index, **sample} for index, sample in enumerate(self.photos)],
                    "categories": [{"id": label} for label in range(self.classes)],
                    "annotations": [{"id": key, **each} for key, each in enumerate(entries, 1)],
                }
                api.createIndex()
            evaluation = COCOeval(*sets, kind)
            whole = {"areaRng": evaluation.params.areaRng[:1], "areaRngLbl": ["all"]}
            vars(evaluation.params).update(whole | settings)
            evaluation.evaluate()
            evaluation.accumulate()
        return evaluation


def precision_in(evaluation: Any) -> np.ndarray:
    """(IoU thresholds, recalls, classes), and NaN for a class without boxes."""
    precision = evaluation.eval["precision"][..., 0, -1]
    return np.where(precision < 0, np.nan, precision)


def as_coco(photo: int, label: int, box: list[float], mask: Any, **more: Any) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    shape = {"bbox": [*box[:2], width, height], "area": width * height, "segmentation": mask}
    return {"image_id": photo, "category_id": label, **shape, **more}
