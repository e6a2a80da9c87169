"""The `segment` task, with its loss."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np
import torch
from mmengine.structures import PixelData
from mmpretrain.evaluation import ConfusionMatrix
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.data.sources.folders import without_image_suffix
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.masks import read_masks, with_mask
from cmtmae_mm.labels.painting import holds_shapes, paint_masks
from cmtmae_mm.labels.samples import (
    IGNORED,
    Labels,
    LabelSets,
    LeftOut,
    ModelClasses,
    Sample,
    Split,
)
from cmtmae_mm.runtime.console import Progress
from cmtmae_mm.runtime.outputs import OutputFolder
from cmtmae_mm.tasks.config_parts import (
    BICUBIC,
    FLIP,
    GROUP_NORM,
    Budget,
    ConfigParts,
    ModelChoices,
)
from cmtmae_mm.tasks.dense import DenseTask
from cmtmae_mm.tasks.predictions import (
    Prediction,
    Threshold,
    Thresholds,
    Writer,
    font_size,
    resized_mask,
    thresholds_of,
    width_and_height,
    winning_class,
)
from cmtmae_mm.tasks.pseudo_labels import PseudoLabeller
from cmtmae_mm.tasks.scores import TaskScores, ThresholdCounts, mean_ratio, percent, resamples
from cmtmae_mm.tasks.segment.tiles import (
    BACKGROUND_CLASS,
    MOST_MASKS_READ,
    MaskTiler,
    pixel_probabilities,
    true_mask,
)
from cmtmae_mm.tasks.tiles import Rectangle
from cmtmae_mm.tasks.views import RegionsByLabel, View, object_views
from cmtmae_mm.viz.masks import palette_image
from cmtmae_mm.weights.model_file import TaskModel
from cmtmae_mm.weights.spec import EncoderSpec

MOST_SORTED = 2**23  # pixels times classes in the loss; beyond that, only some pixels are used


class Segmentation(NamedTuple):
    mask: np.ndarray  # uint8 (height, width), of indices into the model's classes


class Segment(DenseTask):
    """`codes` are the classes' values in the masks that it writes, if not their numbers."""

    name = "segment"
    known_by = ("EncoderDecoder",)
    headings: ClassVar = {"miou": "mIoU", "iou": "IoU"}
    scope = "mmseg"
    other_types = (
        "FCNHead",
        "FPN",
        "Feature2Pyramid",
        "MeanIoULoss",
        "PackSegInputs",
        "SegDataPreProcessor",
        "SegformerHead",
        "UPerHead",
    )
    class_layers = output_layers = ("decode_head.conv_seg",)
    muon_lr = 5e-3
    on_cpu = Budget(patches=350, frozen_share=5 / 6, batch=2, steps=520, work=16e12, head_width=64)
    on_gpu = Budget(patches=1024, frozen_share=0, batch=4, steps=4000)
    predictions_name = "masks"
    counted = "pixels"
    tiler = MaskTiler()
    export_formats = ("onnx",)
    export_outputs: ClassVar = {
        "logits": "(batch, classes, rows, columns); enlarge bilinearly",
        "activation": "softmax",
    }

    def __init__(
        self, classes: list[str], threshold: Threshold = None, codes: Sequence[int] | None = None
    ) -> None:
        super().__init__(classes, threshold)
        self.codes = codes

    @classmethod
    def of_model(cls, model: TaskModel, threshold: Threshold = None) -> "Segment":
        return cls(model.classes, threshold, (model.mask_values or {}).get("codes"))

    # Labels.

    @classmethod
    def read_labels(
        cls, splits: list[Split], left_out: LeftOut, folder: Path, known: ModelClasses | None = None
    ) -> LabelSets:
        masks = folder / "masks"
        are_shapes = [holds_shapes(split.path) for split in splits]
        if all(are_shapes):
            return paint_masks(splits, left_out, masks, known.classes if known else None)
        if any(are_shapes):
            raise UserError(f"Of {splits[0].path} and {splits[1].path}, only one has mask files.")
        scheme, sets = read_masks([split.path for split in splits], left_out, known)

        def converted(samples: list[Sample]) -> list[Sample]:
            return [
                with_mask(sample, scheme.read(Path(sample["seg_map_path"])), masks)
                for sample in Progress(samples, desc="Preparing masks")
            ]

        sets = list(map(converted, sets))
        return LabelSets(scheme.classes, sets, [scheme.note], scheme.as_recorded())

    def views(self, samples: list[Sample], spec: EncoderSpec) -> Iterator[View]:
        classes = len(self.classes)
        return object_views(samples, classes, spec, _regions_in, BACKGROUND_CLASS, MOST_MASKS_READ)

    @classmethod
    def pseudo_labeller(cls) -> PseudoLabeller:
        return MaskLabeller()

    # Training.

    def config_parts(
        self, choices: ModelChoices, train: list[Sample], val: list[Sample]
    ) -> ConfigParts:
        height, width = choices.size
        load_mask = {"type": "LoadAnnotations"}
        resize = {"type": "Resize", "scale": (width, height), "keep_ratio": False, **BICUBIC}
        jitter = resize | {"type": "RandomResize", "ratio_range": (1.0, 1.3)}
        crop = {"type": "RandomCrop", "crop_size": (height, width)}
        sizing = [resize] if choices.is_teacher else [jitter, crop]
        pack = {"type": "PackSegInputs"}
        return ConfigParts(
            description="a feature pyramid and SegFormer's head",
            model=self._model(choices),
            train_steps=[load_mask, *sizing, FLIP, pack],
            val_steps=[resize, load_mask, pack],  # in this order, the truth keeps its size
            curve={"metric": "mIoU", "name": "mIoU"},
            evaluator={"type": "IoUMetric"},
            visualizer="SegLocalVisualizer",
            visualization_hook={"type": "SegVisualizationHook", "interval": 1},
        )

    def _model(self, choices: ModelChoices) -> dict[str, Any]:
        return {
            "type": "EncoderDecoder",
            "data_preprocessor": {
                "type": "SegDataPreProcessor",
                "bgr_to_rgb": True,
                "size": choices.size,
                **choices.statistics,
            },
            **choices.pyramid_parts(),
            "decode_head": {
                "type": "SegformerHead",
                "in_channels": [choices.head_width] * 4,
                "in_index": [0, 1, 2, 3],
                "channels": choices.head_width,
                "num_classes": len(self.classes),
                "norm_cfg": GROUP_NORM,
                "loss_decode": [
                    {"type": "CrossEntropyLoss", "avg_non_ignore": True},
                    {"type": "mmpretrain.MeanIoULoss"},
                ],
            },
            "test_cfg": {"mode": "whole"},
        }

    # Predictions.

    @property
    def planes(self) -> int:
        return len(self.classes)

    def read_threshold(self, threshold: Threshold) -> Thresholds:
        return thresholds_of(threshold, self.classes, first=1)  # the background takes the rest

    def decide(self, data_sample: Any) -> Any:
        if self.thresholds and "seg_logits" in data_sample:  # or else the stitcher has decided
            labels, _ = winning_class(pixel_probabilities(data_sample), self.thresholds)
            data_sample.pred_sem_seg = PixelData(data=labels[None])
        return data_sample

    def result(self, prediction: Prediction) -> Segmentation:
        return Segmentation(_predicted_mask(prediction, prediction.size))

    @contextmanager
    def writer(
        self, output: OutputFolder, names: Sequence[str], probabilities: bool = False
    ) -> Iterator[Writer]:
        stem, count = Counter(map(without_image_suffix, names)).most_common(1)[0]
        if count > 1:
            raise UserError(f"{count} photos would share the mask {stem}.png. Rename one of them.")

        def write(prediction: Prediction) -> None:
            mask = self.result(prediction).mask
            if self.codes:
                mask = np.array(self.codes, np.uint8)[mask]
            stem = without_image_suffix(names[prediction.number])
            with output.write(f"{self.predictions_name}/{stem}.png") as partial:
                palette_image(mask).save(partial, "PNG", bits=8)

        yield write

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> TaskScores:
        classes = len(self.classes)
        confusion = torch.zeros(classes, classes, dtype=torch.int64)
        thresholds = ThresholdCounts(self.classes)
        wrongness, intersections, unions = {}, [], []
        for prediction in predictions:
            truth = true_mask(samples[prediction.number])
            counts = _pixel_confusion(self.result(prediction).mask, truth, classes)
            confusion += counts
            accuracy = int(counts.trace()) / int(counts.sum()) if counts.any() else 1.0
            wrongness[prediction.number] = 1 - accuracy
            intersections.append(counts.diagonal().tolist())
            unions.append((counts.sum(0) + counts.sum(1) - counts.diagonal()).tolist())
            if "seg_logits" in prediction.data_sample:
                _count_pixels(thresholds, pixel_probabilities(prediction.data_sample), truth)
        weights = resamples(len(unions))
        resampled = mean_ratio(
            weights @ np.array(intersections, float), weights @ np.array(unions, float)
        )
        return TaskScores(
            figures=self._figures(confusion) | {"thresholds": thresholds.figures()},
            wrongness=wrongness,
            confusion=confusion,
            resampled={"miou": resampled},
        )

    def _figures(self, confusion: Tensor) -> dict[str, Any]:
        right = confusion.diagonal().double()
        true = confusion.sum(1).double()
        iou = right / (confusion.sum(0) + true - right)
        recall = right / true
        per_class = {
            name: {
                "pixels": int(true[label]),
                "iou": percent(iou[label]),
                "recall": percent(recall[label]),
            }
            for label, name in enumerate(self.classes)
        }
        return {
            "miou": percent(np.nanmean(iou.numpy())),
            "majority": percent(true.max() / true.sum() / true.count_nonzero()),
            "per_class": per_class,
        }

    @cached_property
    def _visualizer(self) -> Any:
        from mmseg.visualization import SegLocalVisualizer

        visualizer = SegLocalVisualizer(alpha=0.5)
        visualizer.dataset_meta = {"classes": self.classes, "palette": self.palette}
        return visualizer

    def _draw(self, canvas: np.ndarray, prediction: Prediction, truth: Sample | None) -> np.ndarray:
        from mmseg.structures import SegDataSample

        size = width_and_height(canvas)
        mask = resized_mask(true_mask(truth), size) if truth else _predicted_mask(prediction, size)
        shown = SegDataSample(pred_sem_seg=PixelData(data=torch.from_numpy(mask)[None]))
        # mmseg's own names lie on the objects, in boxes that look like more of the mask.
        self._visualizer.add_datasample("", canvas, shown, draw_gt=False, with_labels=False)
        self._draw_legend(np.unique(mask[mask < len(self.classes)]), font_size(canvas))
        return self._visualizer.get_image()

    def _draw_legend(self, labels: np.ndarray, size: float) -> None:
        palette = self.palette
        for row, label in enumerate(labels):
            box = {"facecolor": np.divide(palette[label], 255), "edgecolor": "white", "pad": 2}
            place = np.array([0.7, 0.7 + 2.1 * row]) * size
            name = self.classes[label]
            self._visualizer.draw_texts(name, place, round(size), "white", bboxes=box)


def _regions_in(sample: Sample) -> RegionsByLabel:
    """Returns the boxes around each class's connected parts of the mask, the largest first."""
    mask = true_mask(sample)
    regions = {}
    for label in np.flatnonzero(np.bincount(mask.ravel())[:IGNORED]).tolist():
        _, _, statistics, _ = cv2.connectedComponentsWithStats((mask == label).view(np.uint8))
        parts = sorted(statistics[1:].tolist(), key=lambda part: -part[cv2.CC_STAT_AREA])
        regions[label] = [
            Rectangle(x, y, x + width, y + height) for x, y, width, height, _ in parts
        ]
    return regions


def _predicted_mask(prediction: Prediction, size: tuple[int, int]) -> np.ndarray:
    return resized_mask(prediction.data_sample.pred_sem_seg.data[0].numpy(), size)


def _pixel_confusion(predicted: np.ndarray, truth: np.ndarray, classes: int) -> Tensor:
    is_known = truth != IGNORED
    return ConfusionMatrix.calculate(
        torch.from_numpy(predicted[is_known]).int(),
        torch.from_numpy(truth[is_known]).int(),
        classes,
    )


def _count_pixels(counts: ThresholdCounts, probabilities: Tensor, truth: np.ndarray) -> None:
    classes, height, width = probabilities.shape
    truth = resized_mask(truth, (width, height))
    is_known = truth != IGNORED
    is_true = np.equal.outer(range(classes), truth[is_known])
    counts.add_all(probabilities.numpy()[:, is_known], is_true)


@MODELS.register_module()
class MeanIoULoss(nn.Module):
    """A smooth bound on one minus the mean IoU of the batch's classes, for mmseg's heads.

    mmseg's own gives no number for a batch whose pixels are all ignored.
    """

    loss_name = "loss_iou"

    def forward(self, logits: Tensor, labels: Tensor, ignore_index: int, **unused: Any) -> Tensor:
        """Takes logits of (B, classes, H, W) and labels of (B, H, W)."""
        is_known = labels != ignore_index
        step = math.ceil(labels.numel() * len(labels.unique()) / MOST_SORTED)
        probabilities = logits.movedim(1, -1)[is_known][::step].float().softmax(1)
        labels = labels[is_known][::step]
        if not len(labels):
            return probabilities.sum()
        present = labels.unique()
        is_true = labels == present[:, None]
        errors = (is_true.float() - probabilities.T[present]).abs()
        errors, order = errors.sort(descending=True)
        is_true = is_true.gather(1, order)
        # The IoU that is lost if the pixels up to each place in that order are wrong.
        area = is_true.sum(1, keepdim=True)
        lost = 1 - (area - is_true.cumsum(1)) / (area + (~is_true).cumsum(1))
        increments = lost.diff(prepend=torch.zeros_like(lost[:, :1]))
        return (errors * increments).sum(1).mean()


class MaskLabeller(PseudoLabeller):
    def samples_from(
        self,
        predictions: Iterable[Prediction],
        photos: list[Sample],
        teacher_classes: list[str],
        real: Labels,
        folder: Path,
    ) -> list[Sample]:
        numbers = np.array([real.classes.index(name) for name in teacher_classes], np.uint8)
        samples = []
        for prediction in predictions:
            mask = numbers[_predicted_mask(prediction, prediction.size)]
            samples.append(with_mask(photos[prediction.number], mask, folder))
        return samples

    def renumbered(self, sample: Sample, numbers: list[int], folder: Path) -> Sample:
        lookup = np.arange(IGNORED + 1, dtype=np.uint8)
        lookup[: len(numbers)] = numbers
        return with_mask(sample, lookup[true_mask(sample)], folder)
