"""Boxes, and masks if the model has them."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from mmengine.structures import InstanceData

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.boxes import has_masks, read_boxes
from cmtmae_mm.labels.objects import decoded
from cmtmae_mm.labels.samples import Known, Labels, LabelSets, LeftOut, Sample, Split, read_sets
from cmtmae_mm.runtime.collector import collector_paused
from cmtmae_mm.runtime.outputs import OutputFolder
from cmtmae_mm.tasks.base import DenseTask, Detection, Prediction, Scores, Task, resized
from cmtmae_mm.tasks.detect.matching import Objects
from cmtmae_mm.tasks.detect.rcnn import LEAST_SCORE, rcnn
from cmtmae_mm.tasks.detect.scores import BoxScorer, as_coco
from cmtmae_mm.tasks.detect.tiles import instances_by_tile, stitch_boxes
from cmtmae_mm.tasks.recipe import FLIP, SMOOTH, Budget, Choices, Recipe
from cmtmae_mm.tasks.scores import Threshold, percent
from cmtmae_mm.tasks.tiles import Window, tile_sample, worth_learning

SCORES = 0.25, 0.7  # a box never counts below the first, and always from the second


def taught_boxes(
    found: dict[int, list[dict]], classes: list[str], real: Labels
) -> dict[int, list[dict]]:
    """Within those limits, each class keeps as many boxes for a photo as the real labels have."""
    numbers, scores = list(map(real.classes.index, classes)), defaultdict(list)
    for box in chain(*found.values()):
        scores[box["label"]].append(box["score"])
    counts = Counter(each["bbox_label"] for sample in real.samples for each in sample["instances"])
    least, masks = {}, has_masks(real.samples)
    for label, own in scores.items():
        wanted = round(counts[numbers[label]] * len(found) / len(real.samples))
        least[label] = np.clip(min(sorted(own)[::-1][:wanted], default=1), *SCORES)

    def is_kept(box: dict) -> bool:
        sides = np.subtract(box["box"][2:], box["box"][:2])
        return box["score"] >= least[box["label"]] and sides.min() >= 1

    def instance(box: dict) -> dict:
        own = {"bbox": box["box"], "bbox_label": numbers[box["label"]], "ignore_flag": 0}
        return own | ({"mask": box["mask"]} if masks else {})

    return {photo: list(map(instance, filter(is_kept, own))) for photo, own in found.items()}


SURE = 0.5  # the least score of a box that is drawn, or counted in the confusion matrix


class Detect(DenseTask):
    scope, models = "mmdet", ("FasterRCNN", "MaskRCNN")
    types: ClassVar = {
        *("DetDataPreprocessor", "RPNHead", "AnchorGenerator", "StandardRoIHead", "nms", "L1Loss"),
        *("SingleRoIExtractor", "RoIAlign", "Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead"),
        *("FCNMaskHead", "MaxIoUAssigner", "RandomSampler", "PackDetInputs", "FPN", "GIoULoss"),
    }
    on_cpu, on_gpu = Budget(350, 5 / 6, 2, 1500, 20e12, 64), Budget(2048, 0, 2, 10_000)
    headings: ClassVar = {"ap50": "AP50", "ap": "AP", "mask_ap": "Mask AP"}
    counted = f"boxes with a score of {SURE} and an IoU of 0.5"
    exports = ("onnx",)
    class_layers = tuple(
        f"roi_head.{name}"
        for name in ("bbox_head.fc_cls", "bbox_head.fc_reg", "mask_head.conv_logits")
    )
    output_layers = (*class_layers, "rpn_head.rpn_cls", "rpn_head.rpn_reg")

    def __init__(self, classes: list[str], threshold: Threshold = None) -> None:
        super().__init__(classes, threshold)
        if min(self.least.values(), default=1) < LEAST_SCORE:
            raise UserError(f"A detector gives no box below {LEAST_SCORE}. Raise --threshold.")

    @staticmethod
    def read_labels(
        splits: list[Split], left_out: LeftOut, folder: Path, known: Known | None = None
    ) -> LabelSets:
        return read_sets(read_boxes, splits, left_out, known)

    def recipe(self, choices: Choices, samples: list[Sample]) -> Recipe:
        masks = has_masks(samples)
        most_objects = max(len(sample["instances"]) for sample in samples)
        resize = {"type": "Resize", "scale": choices.size[::-1], "keep_ratio": True, **SMOOTH}
        jitter = resize | {"type": "RandomResize", "ratio_range": (0.85, 1.0)}
        facts = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")
        return Recipe(
            "Mask R-CNN" if masks else "Faster R-CNN",
            rcnn(choices, len(self.classes), most_objects, masks),
            [
                {"type": "LoadAnnotations", "with_mask": masks},
                resize if choices.is_teacher else jitter,
                FLIP,
                {"type": "PackDetInputs"},
            ],
            [resize, {"type": "PackDetInputs", "meta_keys": facts}],
            {"type": "CocoMetric"},
            {"metric": "coco/bbox_mAP", "name": "AP", "factor": 100},
            "DetLocalVisualizer",
            {"type": "DetVisualizationHook"},
        )

    @property
    def planes(self) -> int:
        return 100  # masks

    @staticmethod
    def palette(classes: int) -> list[tuple[int, ...]]:
        return Task.palette(classes + 1)[1:]  # black is for a background

    def object_sizes(self, samples: list[Sample]) -> tuple[float, float]:
        sides = defaultdict(list)
        for each in (
            each for sample in samples for each in sample["instances"] if not each["ignore_flag"]
        ):
            sides[each["bbox_label"]].append(np.subtract(each["bbox"][2:], each["bbox"][:2]))
        usual = [np.median(np.prod(own, 1)) ** 0.5 for own in sides.values()]
        return float(np.quantile(usual, 0.25, method="lower")), float(
            max(np.median(np.max(own, 1)) for own in sides.values())
        )

    def cut(self, sample: Sample, tiles: list[Window], folder: Path) -> list[Sample]:
        instances = instances_by_tile(sample, tiles)
        filled = [any(not each["ignore_flag"] for each in instances[tile]) for tile in tiles]
        kept = worth_learning(sample, tiles, filled)
        return [tile_sample(sample, tile) | {"instances": instances[tile]} for tile in kept]

    def stitch(self, rows: list[list[Window]], run: Callable[[Window], Any]) -> Any:
        return stitch_boxes(rows, run)

    def decide(self, sample: Any) -> Any:
        if self.least:
            sample.pred_instances = self._reaching(sample.pred_instances, 0)
        return sample

    def _reaching(self, found: Any, usual: float) -> Any:
        least = torch.tensor([self.least.get(label, usual) for label in found.labels.tolist()])
        return found[found.scores >= least]

    def result(self, prediction: Prediction) -> Detection:
        found, own = list(_detections(prediction)), prediction.sample.pred_instances
        return Detection(
            np.array([each["box"] for each in found]).reshape(-1, 4),
            [self.classes[each["label"]] for each in found],
            np.array([each["score"] for each in found]),
            [each["mask"] for each in found] if "masks" in own or "runs" in own else None,
        )

    def as_labels(
        self, predictions: Iterable[Prediction], photos: list[Sample], real: Labels, folder: Path
    ) -> list[Sample]:
        found = {each.number: list(_detections(each)) for each in predictions}
        return [
            photos[number] | {"instances": own}
            for number, own in taught_boxes(found, self.classes, real).items()
        ]

    def write(
        self, predictions: Iterable[Prediction], names: Sequence[str], to: OutputFolder
    ) -> str:
        with to.write(name := "detections.json") as partial, partial.open("w") as file:
            file.write("[")
            found = (
                (prediction.number, each)
                for prediction in predictions
                for each in _detections(prediction)
            )
            for index, (number, each) in enumerate(found):
                entry = {"path": names[number], **each, "label": self.classes[each["label"]]}
                file.write(f"{',' * bool(index)}\n{json.dumps(entry)}")
            file.write("\n]\n")
        return name

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> Scores:
        found = Objects.of(
            as_coco(
                prediction.number, each["label"], each["box"], each.get("mask"), score=each["score"]
            )
            for prediction in predictions
            for each in _detections(prediction)
        )
        truth = Objects.of(
            as_coco(
                i, each["bbox_label"], each["bbox"], each.get("mask"), iscrowd=each["ignore_flag"]
            )
            for i, sample in enumerate(samples)
            for each in sample["instances"]
        )
        return self._scores(found, truth, samples)

    @collector_paused()  # the index of a crowded photo would set it off again and again
    def _scores(self, found: Objects, truth: Objects, samples: Sequence[Sample]) -> Scores:
        scorer = BoxScorer(truth, samples, len(self.classes))
        boxes = scorer.judge_boxes(found)
        precision = scorer.precision(boxes)
        figures: dict[str, Any] = _averages(precision)
        if has_masks(list(samples)) and any(found.masks):
            figures["mask_ap"] = _averages(scorer.precision(scorer.judge_masks(found)))["ap"]
        figures["per_class"] = {
            name: {"boxes": int(scorer.counts[:, label].sum()), **_averages(precision[:, label])}
            for label, name in enumerate(self.classes)
        }
        figures["thresholds"] = scorer.thresholds(boxes, self.classes)
        confusion, errors = scorer.mistakes(found.where(found.scores >= SURE))
        return Scores(figures, confusion, errors, scorer.resampled(boxes))

    def _visualizer(self) -> Any:
        from mmdet.visualization import DetLocalVisualizer

        return DetLocalVisualizer(line_width=2)

    def _draw(
        self, visualizer: Any, photo: np.ndarray, prediction: Prediction, truth: Sample | None
    ) -> None:
        size = photo.shape[1], photo.shape[0]
        if truth:
            boxes = torch.tensor([each["bbox"] for each in truth["instances"]]).view(-1, 4)
            labels = torch.tensor([each["bbox_label"] for each in truth["instances"]]).long()
            shown = InstanceData(bboxes=boxes * _scale(prediction.size, size), labels=labels)
        else:
            shown = self._reaching(prediction.sample.pred_instances, SURE)
            shown.bboxes = shown.bboxes * _scale(prediction.photo.shape[1::-1], size)
            if "masks" in shown:
                masks = np.array([resized(mask.numpy(), size) for mask in shown.masks], bool)
                shown.masks = torch.from_numpy(masks).view(-1, *photo.shape[:2])
        sample = type(prediction.sample)(gt_instances=shown)
        visualizer.add_datasample("", photo, sample, draw_pred=False)


def _scale(size: Sequence[int], to: Sequence[int]) -> torch.Tensor:
    """Of a box, from one width and height of its photo to another."""
    return (torch.tensor(to) / torch.tensor(size)).repeat(2)


def _detections(prediction: Prediction) -> Iterator[dict[str, Any]]:
    from pycocotools.mask import encode

    found = prediction.sample.pred_instances
    scale = _scale(prediction.photo.shape[1::-1], prediction.size)
    for index, box in enumerate((found.bboxes * scale).numpy()):
        entry = {
            "label": int(found.labels[index]),
            "score": round(float(found.scores[index]), 6),
            "box": [round(value, 2) for value in box.tolist()],
        }
        if "masks" in found or "runs" in found:
            runs = found.runs[index] if "runs" in found else None
            if not runs or tuple(runs["size"]) != prediction.size[::-1]:
                mask = decoded(runs) if runs else found.masks[index].numpy()
                runs = encode(np.asfortranarray(resized(mask, prediction.size)))
            entry["mask"] = {"size": runs["size"], "counts": runs["counts"].decode()}
        yield entry


def _averages(precision: np.ndarray) -> dict[str, float | None]:
    mean = np.nanmean if np.isfinite(precision).any() else np.mean
    return {"ap50": percent(mean(precision[0])), "ap": percent(mean(precision))}
