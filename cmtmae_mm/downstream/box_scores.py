"""Boxes and their masks, scored by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmpretrain.evaluation import ConfusionMatrix

from cmtmae_mm.data.labels.samples import Sample


@dataclass
class BoxScorer:
    truth: list  # from `as_coco`, like what is found
    photos: Sequence[Sample]
    classes: int

    def precision(self, found: list, kind: str) -> np.ndarray:
        """(IoU thresholds, recalls, classes), and NaN for a class without boxes."""
        precision = self._evaluated(found, kind).eval["precision"][..., 0, -1]
        return np.where(precision < 0, np.nan, precision)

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


def as_coco(photo: int, label: int, box: list[float], mask: Any, **more: Any) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    shape = {"bbox": [*box[:2], width, height], "area": width * height, "segmentation": mask}
    return {"image_id": photo, "category_id": label, **shape, **more}
