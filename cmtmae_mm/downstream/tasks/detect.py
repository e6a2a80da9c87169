"""Boxes, and masks if the model has them."""

import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData
from mmpretrain.evaluation import ConfusionMatrix

from cmtmae_mm.data.labels.boxes import has_masks
from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.downstream.predictor import Answer
from cmtmae_mm.downstream.tasks.base import Scores, Task, percent, resized
from cmtmae_mm.weights.atomic import atomic_write

SURE = 0.5  # the least score of a box that is drawn, or counted in the confusion matrix


class Detect(Task):
    @staticmethod
    def palette(classes: int) -> list[tuple[int, ...]]:
        return Task.palette(classes + 1)[1:]  # black is for a background

    def write(self, answers: Iterable[Answer], names: Sequence[str], folder: Path) -> Path:
        with atomic_write(path := folder / "detections.json") as partial, partial.open("w") as file:
            file.write("[")
            found = ((answer.number, each) for answer in answers for each in _detections(answer))
            for index, (number, each) in enumerate(found):
                entry = {"path": names[number], **each, "label": self.classes[each["label"]]}
                file.write(f"{',' * bool(index)}\n{json.dumps(entry)}")
            file.write("\n]\n")
        return path

    def score(self, answers: Iterable[Answer], samples: Sequence[Sample]) -> Scores:
        found = [
            _as_coco(
                answer.number, each["label"], each["box"], each.get("mask"), score=each["score"]
            )
            for answer in answers
            for each in _detections(answer)
        ]
        truth = [
            _as_coco(
                i, each["bbox_label"], each["bbox"], each.get("mask"), iscrowd=each["ignore_flag"]
            )
            for i, sample in enumerate(samples)
            for each in sample["instances"]
        ]
        precision = self._precision(truth, found, samples, "bbox")
        counts = Counter(each["category_id"] for each in truth if not each["iscrowd"])
        figures: dict[str, Any] = _averages(precision)
        if has_masks(list(samples)) and found and found[0]["segmentation"]:
            figures["mask_ap"] = _averages(self._precision(truth, found, samples, "segm"))["ap"]
        figures["per_class"] = {
            name: {"boxes": counts[label], **_averages(precision[:, :, label])}
            for label, name in enumerate(self.classes)
        }
        return Scores(figures, *self._mistakes(truth, found, samples))

    def _precision(
        self, truth: list, found: list, samples: Sequence[Sample], kind: str
    ) -> np.ndarray:
        """(IoU thresholds, recalls, classes), and NaN for a class without boxes."""
        precision = self._evaluated(truth, found, samples, kind).eval["precision"][..., 0, -1]
        return np.where(precision < 0, np.nan, precision)

    def _mistakes(self, truth: list, found: list, samples: Sequence[Sample]) -> tuple[Any, dict]:
        """The sure boxes are matched at an IoU of a half, whatever their classes."""
        sure, nothing = [each for each in found if each["score"] >= SURE], len(self.classes)
        settings = {"useCats": 0, "iouThrs": np.array([0.5]), "maxDets": [len(sure) + 1]}
        evaluation = self._evaluated(truth, sure, samples, "bbox", **settings)
        pairs, errors = [], {}
        for photo in filter(None, evaluation.evalImgs):
            true, answered = (
                {0: nothing} | {key: api.anns[key]["category_id"] for key in photo[ids]}
                for api, ids in ((evaluation.cocoGt, "gtIds"), (evaluation.cocoDt, "dtIds"))
            )
            matches = zip(photo["dtIds"], photo["dtMatches"][0], photo["dtIgnore"][0], strict=True)
            own = [(answered[key], true[match]) for key, match, ignored in matches if not ignored]
            objects = zip(photo["gtIds"], photo["gtMatches"][0], photo["gtIgnore"], strict=True)
            own += [
                (nothing, true[key]) for key, match, ignored in objects if not match and not ignored
            ]
            errors[int(photo["image_id"])] = float(sum(first != second for first, second in own))
            pairs += own
        return ConfusionMatrix.calculate(
            *torch.tensor(pairs).view(-1, 2).long().T, nothing + 1
        ), errors

    def _evaluated(
        self, truth: list, found: list, samples: Sequence[Sample], kind: str, **settings: Any
    ) -> Any:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        sets = COCO(), COCO()
        with redirect_stdout(io.StringIO()):
            for api, entries in zip(sets, (truth, found), strict=True):
                api.dataset = {
                    "images": [{"id": index, **sample} for index, sample in enumerate(samples)],
                    "categories": [{"id": label} for label in range(len(self.classes))],
                    "annotations": [{"id": key, **each} for key, each in enumerate(entries, 1)],
                }
                api.createIndex()
            evaluation = COCOeval(*sets, kind)
            whole = {"areaRng": evaluation.params.areaRng[:1], "areaRngLbl": ["all"]}
            vars(evaluation.params).update(whole | settings)
            evaluation.evaluate()
            evaluation.accumulate()
        return evaluation

    def _visualizer(self) -> Any:
        from mmdet.visualization import DetLocalVisualizer

        return DetLocalVisualizer(line_width=2)

    def _draw(
        self, visualizer: Any, photo: np.ndarray, answer: Answer, truth: Sample | None
    ) -> None:
        size = photo.shape[1], photo.shape[0]
        if truth:
            boxes = torch.tensor([each["bbox"] for each in truth["instances"]]).view(-1, 4)
            labels = torch.tensor([each["bbox_label"] for each in truth["instances"]]).long()
            shown = InstanceData(bboxes=boxes * _scale(answer.size, size), labels=labels)
        else:
            shown = answer.sample.pred_instances[answer.sample.pred_instances.scores >= SURE]
            shown.bboxes = shown.bboxes * _scale(answer.photo.shape[1::-1], size)
            if "masks" in shown:
                masks = np.array([resized(mask.numpy(), size) for mask in shown.masks], bool)
                shown.masks = torch.from_numpy(masks).view(-1, *photo.shape[:2])
        sample = type(answer.sample)(gt_instances=shown)
        visualizer.add_datasample("", photo, sample, draw_pred=False)


def _scale(size: Sequence[int], to: Sequence[int]) -> torch.Tensor:
    """Of a box, from one width and height of its photo to another."""
    return (torch.tensor(to) / torch.tensor(size)).repeat(2)


def _detections(answer: Answer) -> Iterator[dict[str, Any]]:
    from pycocotools.mask import encode

    found, scale = answer.sample.pred_instances, _scale(answer.photo.shape[1::-1], answer.size)
    for index, box in enumerate((found.bboxes * scale).tolist()):
        entry = {
            "label": int(found.labels[index]),
            "score": round(float(found.scores[index]), 6),
            "box": [round(value, 2) for value in box],
        }
        if "masks" in found:
            runs = encode(np.asfortranarray(resized(found.masks[index].numpy(), answer.size)))
            entry["mask"] = {"size": runs["size"], "counts": runs["counts"].decode()}
        yield entry


def _as_coco(photo: int, label: int, box: list[float], mask: Any, **more: Any) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    shape = {"bbox": [*box[:2], width, height], "area": width * height, "segmentation": mask}
    return {"image_id": photo, "category_id": label, **shape, **more}


def _averages(precision: np.ndarray) -> dict[str, float | None]:
    mean = np.nanmean if np.isfinite(precision).any() else np.mean
    return {"ap50": percent(mean(precision[0])), "ap": percent(mean(precision))}
