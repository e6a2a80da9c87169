"""The `detect` task."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from mmengine.structures import InstanceData

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.boxes import has_masks, read_boxes
from cmtmae_mm.labels.samples import LabelSets, LeftOut, ModelClasses, Sample, Split, read_sets
from cmtmae_mm.runtime.outputs import OutputFolder
from cmtmae_mm.tasks.config_parts import BICUBIC, FLIP, Budget, ConfigParts, ModelChoices
from cmtmae_mm.tasks.dense import DenseTask
from cmtmae_mm.tasks.detect.detections import BoxLabeller, box_scale, detected_in, gives_masks
from cmtmae_mm.tasks.detect.export import export_detector
from cmtmae_mm.tasks.detect.matching import Objects
from cmtmae_mm.tasks.detect.rcnn import LEAST_SCORE, rcnn
from cmtmae_mm.tasks.detect.scores import SURE, as_coco, score_objects
from cmtmae_mm.tasks.detect.tiles import BoxTiler
from cmtmae_mm.tasks.exports import ExportJob
from cmtmae_mm.tasks.predictions import (
    Prediction,
    Threshold,
    Thresholds,
    Writer,
    resized_mask,
    thresholds_of,
    width_and_height,
)
from cmtmae_mm.tasks.pseudo_labels import PseudoLabeller
from cmtmae_mm.tasks.scores import TaskScores
from cmtmae_mm.tasks.tiles import Rectangle
from cmtmae_mm.tasks.views import RegionsByLabel, View, object_views
from cmtmae_mm.viz.masks import colours
from cmtmae_mm.weights.spec import EncoderSpec

CLASSIFIER_LAYER = "roi_head.bbox_head.fc_cls"
REGRESSOR_LAYER = "roi_head.bbox_head.fc_reg"
SCORED_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")


class Detection(NamedTuple):
    boxes: np.ndarray  # (N, 4) as left, top, right and bottom in pixels, the surest first
    labels: list[str]
    scores: np.ndarray
    masks: list | None  # in COCO's run lengths, from Mask R-CNN


class Detect(DenseTask):
    name = "detect"
    known_by = ("FasterRCNN", "MaskRCNN")
    headings: ClassVar = {"ap50": "AP50", "ap": "AP", "mask_ap": "Mask AP"}
    scope = "mmdet"
    other_types = (
        "AnchorGenerator",
        "DetDataPreprocessor",
        "FCNMaskHead",
        "FPN",
        "GIoULoss",
        "L1Loss",
        "MaxIoUAssigner",
        "PackDetInputs",
        "RPNHead",
        "RandomSampler",
        "RoIAlign",
        "Shared2FCBBoxHead",
        "Shared4Conv1FCBBoxHead",
        "SingleRoIExtractor",
        "StandardRoIHead",
        "nms",
    )
    class_layers = (CLASSIFIER_LAYER, REGRESSOR_LAYER, "roi_head.mask_head.conv_logits")
    output_layers = (*class_layers, "rpn_head.rpn_cls", "rpn_head.rpn_reg")
    muon_lr = 2e-3
    on_cpu = Budget(patches=350, frozen_share=5 / 6, batch=2, steps=1500, work=20e12, head_width=64)
    on_gpu = Budget(patches=2048, frozen_share=0, batch=2, steps=10_000)
    predictions_name = "detections.json"
    counted = f"boxes with a score of {SURE} and an IoU of 0.5"
    tiler = BoxTiler()
    export_formats = ("onnx",)
    export_outputs: ClassVar = {
        "boxes": "left, top, right and bottom in the input's pixels, after NMS",
        "activation": None,
    }

    @property
    def palette(self) -> list[tuple[int, ...]]:
        return colours(len(self.classes) + 1)[1:]  # black is for a background

    # Labels.

    @classmethod
    def read_labels(
        cls, splits: list[Split], left_out: LeftOut, folder: Path, known: ModelClasses | None = None
    ) -> LabelSets:
        return read_sets(read_boxes, splits, left_out, known)

    def views(self, samples: list[Sample], spec: EncoderSpec) -> Iterator[View]:
        return object_views(samples, len(self.classes), spec, _regions_in)

    @classmethod
    def pseudo_labeller(cls) -> PseudoLabeller:
        return BoxLabeller()

    # Training.

    def config_parts(
        self, choices: ModelChoices, train: list[Sample], val: list[Sample]
    ) -> ConfigParts:
        _check_not_too_thin([*train, *val], max(choices.size))
        with_masks = has_masks(train)
        most_objects = max(len(sample["instances"]) for sample in train)
        height, width = choices.size
        resize = {"type": "Resize", "scale": (width, height), "keep_ratio": True, **BICUBIC}
        jitter = resize | {"type": "RandomResize", "ratio_range": (0.85, 1.0)}
        return ConfigParts(
            description="Mask R-CNN" if with_masks else "Faster R-CNN",
            model=rcnn(choices, len(self.classes), most_objects, with_masks),
            train_steps=[
                {"type": "LoadAnnotations", "with_mask": with_masks},
                resize if choices.is_teacher else jitter,
                FLIP,
                {"type": "PackDetInputs"},
            ],
            val_steps=[resize, {"type": "PackDetInputs", "meta_keys": SCORED_KEYS}],
            curve={"metric": "coco/bbox_mAP", "name": "AP", "factor": 100},
            evaluator={"type": "CocoMetric"},
            visualizer="DetLocalVisualizer",
            visualization_hook={"type": "DetVisualizationHook"},
        )

    def class_rows(
        self, model: dict[str, Any], layer: str, classes: list[str]
    ) -> Sequence[str | None] | None:
        if layer == CLASSIFIER_LAYER:
            return [*classes, None]  # the background's row comes last
        if layer == REGRESSOR_LAYER and model["roi_head"]["bbox_head"].get("reg_class_agnostic"):
            return None
        return super().class_rows(model, layer, classes)

    # Predictions.

    @property
    def planes(self) -> int:
        return 100  # masks

    def read_threshold(self, threshold: Threshold) -> Thresholds:
        thresholds = thresholds_of(threshold, self.classes)
        if min(thresholds.values(), default=1) < LEAST_SCORE:
            raise UserError(f"A detector gives no box below {LEAST_SCORE}. Raise --threshold.")
        return thresholds

    def decide(self, data_sample: Any) -> Any:
        if self.thresholds:
            data_sample.pred_instances = self._reaching(data_sample.pred_instances, usual=0)
        return data_sample

    def _reaching(self, instances: Any, usual: float) -> Any:
        """Keeps the objects that reach their class's threshold, or else the `usual` one."""
        thresholds = [self.thresholds.get(label, usual) for label in instances.labels.tolist()]
        return instances[instances.scores >= torch.tensor(thresholds)]

    def result(self, prediction: Prediction) -> Detection:
        objects = detected_in(prediction)
        with_masks = gives_masks(prediction.data_sample.pred_instances)
        return Detection(
            boxes=np.array([detected.box for detected in objects]).reshape(-1, 4),
            labels=[self.classes[detected.label] for detected in objects],
            scores=np.array([detected.score for detected in objects]),
            masks=[detected.mask for detected in objects] if with_masks else None,
        )

    @contextmanager
    def writer(
        self, output: OutputFolder, names: Sequence[str], probabilities: bool = False
    ) -> Iterator[Writer]:
        """Streams a JSON list, with a line for each object."""
        separator = "\n"

        def write(prediction: Prediction) -> None:
            nonlocal separator
            for detected in detected_in(prediction):
                entry = {
                    "path": names[prediction.number],
                    "label": self.classes[detected.label],
                    "score": detected.score,
                    "box": detected.box,
                }
                if detected.mask:
                    entry["mask"] = detected.mask
                file.write(separator + json.dumps(entry))
                separator = ",\n"

        with output.write(self.predictions_name) as partial, partial.open("w") as file:
            file.write("[")
            yield write
            file.write("\n]\n")

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> TaskScores:
        predicted = Objects.of(
            as_coco(prediction.number, label, box, mask, score=score)
            for prediction in predictions
            for label, score, box, mask in detected_in(prediction)
        )
        return score_objects(predicted, samples, self.classes)

    @cached_property
    def _visualizer(self) -> Any:
        from mmdet.visualization import DetLocalVisualizer

        visualizer = DetLocalVisualizer(line_width=2)
        visualizer.dataset_meta = {"classes": self.classes, "palette": self.palette}
        return visualizer

    def _draw(self, canvas: np.ndarray, prediction: Prediction, truth: Sample | None) -> np.ndarray:
        from mmdet.structures import DetDataSample

        size = width_and_height(canvas)
        if truth:
            shown = _true_instances(truth)
            shown.bboxes = shown.bboxes * box_scale(prediction.size, size)
        else:
            shown = self._reaching(prediction.data_sample.pred_instances, usual=SURE)
            shown.bboxes = shown.bboxes * box_scale(width_and_height(prediction.photo), size)
        if "masks" in shown:
            masks = np.array([resized_mask(mask.numpy(), size) for mask in shown.masks], bool)
            shown.masks = torch.from_numpy(masks).view(-1, *canvas.shape[:2])
        data_sample = DetDataSample(gt_instances=shown)
        self._visualizer.add_datasample("", canvas, data_sample, draw_pred=False)
        return self._visualizer.get_image()

    def export(self, job: ExportJob) -> float:
        return export_detector(job)


def _regions_in(sample: Sample) -> RegionsByLabel:
    regions: RegionsByLabel = {}
    for instance in sample["instances"]:
        if not instance["ignore_flag"]:
            region = Rectangle._make(max(0, round(value)) for value in instance["bbox"])
            regions.setdefault(instance["bbox_label"], []).append(region)
    return regions


def _check_not_too_thin(samples: list[Sample], input_side: int) -> None:
    """The input keeps each photo's shape, and must keep a row of it."""
    for sample in samples:
        short, long = sorted((sample["width"], sample["height"]))
        if short * input_side < long:
            raise UserError(
                f"{sample['img_path']} is too thin to train on. Cut it up, or --exclude it."
            )


def _true_instances(sample: Sample) -> Any:
    boxes = torch.tensor([instance["bbox"] for instance in sample["instances"]])
    labels = torch.tensor([instance["bbox_label"] for instance in sample["instances"]])
    return InstanceData(bboxes=boxes.view(-1, 4), labels=labels.long())
