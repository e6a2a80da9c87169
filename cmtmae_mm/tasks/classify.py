"""One class for each photo."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from mmpretrain.evaluation import ConfusionMatrix
from mmpretrain.models import LabelSmoothLoss
from mmpretrain.registry import MODELS
from mmpretrain.visualization import UniversalVisualizer
from torch import Tensor

from cmtmae_mm.data.text_files import as_text, open_table
from cmtmae_mm.labels.classes import read_classes
from cmtmae_mm.labels.samples import Known, Labels, LabelSets, LeftOut, Sample, Split, read_sets
from cmtmae_mm.runtime.outputs import OutputFolder
from cmtmae_mm.tasks.base import Classification, Prediction, Scores, Task, font_size
from cmtmae_mm.tasks.recipe import FLIP, SMOOTH, Budget, Choices, Recipe
from cmtmae_mm.tasks.scores import ThresholdCounts, decide, mean_ratio, percent, resamples

MOST_BOOST = 5  # much more would let a smoothed label's remainder outweigh the right class


@MODELS.register_module()
class LogitAdjustedLoss(LabelSmoothLoss):
    """Training handicaps the rare classes, so the model's own logits favour them.

    Args:
        counts: Of each class's training samples.
        power: A class that is n times rarer than the commonest gains n ** `power` in odds.
    """

    handicap: Tensor

    def __init__(self, counts: Sequence[int], power: float = 0.5, **smoothing: Any) -> None:
        super().__init__(**smoothing)
        boost = (max(counts) / torch.tensor(counts).clamp_min(1)) ** power
        self.register_buffer("handicap", boost.clamp_max(MOST_BOOST).log(), persistent=False)

    def forward(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(logits - self.handicap, *args, **kwargs)


TABLE = "predictions.csv"
SMOOTHING = 0.1  # of the labels
MOST_SOFT = 200  # classes; with more, only the teacher's choice is stored


class Classify(Task):
    scope, models, is_dense = "mmpretrain", ("ImageClassifier",), False
    types: ClassVar = {
        *("GlobalAveragePooling", "ClsBatchNormNeck", "LinearClsHead", "LabelSmoothLoss"),
        *("TruncNormal", "Mixup", "CutMix", "ResizeEdge", "CenterCrop", "PackInputs"),
        *("ClsDataPreprocessor", "LogitAdjustedLoss"),
    }
    lr = 3e-5  # it trains more of its blocks than the others, in larger batches
    on_cpu, on_gpu = Budget(64, 1 / 4, 16, 1000, 45e12, taught=0.5), Budget(256, 0, 32, 3000)
    headings: ClassVar = {"top1": "Top-1", "balanced": "Balanced"}
    counted, exports, class_layers = "photos", ("timm", "transformers", "onnx"), ("head.fc",)

    @staticmethod
    def read_labels(
        splits: list[Split], left_out: LeftOut, folder: Path, known: Known | None = None
    ) -> LabelSets:
        return read_sets(read_classes, splits, left_out, known)

    def for_training(self, samples: list[Sample]) -> list[Sample]:
        """Beside a teacher's probabilities, a real label becomes such a row too."""
        if any("gt_score" in sample for sample in samples):
            rows = np.eye(len(self.classes)).tolist()
            samples = [{"gt_score": rows[sample["gt_label"]]} | sample for sample in samples]
        return samples

    def recipe(self, choices: Choices, samples: list[Sample]) -> Recipe:
        spec, classes = choices.spec, len(self.classes)
        (height, width), variant = spec.image_size, spec.variant
        # transformers' DINOv2 has no classifier for the class token alone. Frozen, that is better.
        by_token = variant.class_token and (choices.is_teacher or not variant.layer_scale)
        out_type = "pooled" if spec.is_timm else "cls_token" if by_token else "featmap"
        model = {
            "type": "ImageClassifier",
            "data_preprocessor": {"num_classes": classes, "to_rgb": True, **choices.statistics},
            "backbone": choices.backbone(out_type),
            "neck": {"type": "GlobalAveragePooling"} if out_type == "featmap" else None,
            "head": {
                "type": "LinearClsHead",
                "num_classes": classes,
                "in_channels": spec.width,
                "loss": self._loss(samples),
                "init_cfg": {"type": "TruncNormal", "layer": "Linear", "std": 2e-5},
            },
        }
        # The whole photo is seen, since a defect may lie at its edge.
        larger = {"type": "Resize", "scale": (round(1.06 * width), round(1.06 * height)), **SMOOTH}
        crop, pack = {"type": "RandomCrop", "crop_size": (height, width)}, {"type": "PackInputs"}
        return Recipe(
            "a linear head",
            model,
            [larger, crop, FLIP, pack],
            [{"type": "Resize", "scale": (width, height), **SMOOTH}, pack],
            {"type": "Accuracy"},
            {"metric": "single-label/recall", "name": "balanced"},
            "UniversalVisualizer",
            {"type": "VisualizationHook"},
            {"type": "SingleLabelMetric", "items": ["recall"], "num_classes": classes},
        )

    def _loss(self, samples: list[Sample]) -> dict:
        found = Counter(sample["gt_label"] for sample in samples)
        counts = [found[label] for label in range(len(self.classes))]
        return {"type": "LogitAdjustedLoss", "counts": counts, "label_smooth_val": SMOOTHING}

    def decide(self, sample: Any) -> Any:
        label, is_chosen = decide(sample.pred_score, self.least)
        return sample.set_pred_label(label.view(1)[: int(is_chosen)])

    def result(self, prediction: Prediction) -> Any:
        named = dict(zip(self.classes, prediction.sample.pred_score.tolist(), strict=True))
        label = next((self.classes[label] for label in prediction.sample.pred_label), None)
        return Classification(label, named[label] if label else max(named.values()), named)

    def as_labels(
        self, predictions: Iterable[Prediction], photos: list[Sample], real: Labels, folder: Path
    ) -> list[Sample]:
        samples = []
        for each in predictions:
            label, _, probabilities = self.result(each)
            soft = {"gt_score": [round(probabilities[name], 4) for name in real.classes]}
            own = {"gt_label": real.classes.index(label)} | (
                soft if len(self.classes) <= MOST_SOFT else {}
            )
            samples.append(photos[each.number] | own)
        return samples

    def write(
        self, predictions: Iterable[Prediction], names: Sequence[str], to: OutputFolder
    ) -> str:
        heading, more = ["path", "label", "score"], self.classes * self.keeps_scores
        heading += [f"p({name})" if name in heading else as_text(name) for name in more]
        with to.write(TABLE) as partial, open_table(partial, chain(names, self.classes)) as file:
            (table := csv.writer(file)).writerow(heading)
            for prediction in predictions:
                result = self.result(prediction)
                label, score = self._cells(result)
                scores = (f"{result.probabilities[name]:.4f}" for name in more)
                table.writerow([as_text(names[prediction.number]), as_text(label), score, *scores])
        return TABLE

    @staticmethod
    def _cells(result: Any) -> tuple[str, str]:
        return result.label or "", f"{result.score:.4f}"

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> Scores:
        found = {prediction.number: prediction.sample.pred_score for prediction in predictions}
        scores, truth = torch.stack([*found.values()]), [samples[n]["gt_label"] for n in found]
        confusion = ConfusionMatrix.calculate(scores.argmax(1), truth, len(self.classes))
        right, counts = confusion.diagonal().double(), confusion.sum(1)
        columns = self.classes, counts.tolist(), right / counts, right / confusion.sum(0)
        is_true = np.equal.outer(truth, range(len(self.classes)))
        (thresholds := ThresholdCounts(self.classes)).add_all(scores.numpy().T, is_true.T)
        figures = {
            "top1": percent(right.sum() / counts.sum()),
            "balanced": percent((right / counts).nanmean()),
            "majority": percent(int(counts.max()) / len(truth)),
            "per_class": {
                name: {"images": count, "recall": percent(recall), "precision": percent(precision)}
                for name, count, recall, precision in zip(*columns, strict=True)
            },
            "thresholds": thresholds.figures(),
        }
        weights, is_right = resamples(len(truth)), scores.argmax(1).numpy() == truth
        hits, photos = (weights * is_right) @ is_true, weights @ is_true
        resampled = {"top1": 100 * hits.sum(1) / len(truth), "balanced": mean_ratio(hits, photos)}
        errors = (scores.amax(1) - scores[range(len(truth)), truth]).tolist()
        return Scores(figures, confusion, dict(zip(found, errors, strict=True)), resampled)

    def _visualizer(self) -> Any:
        return UniversalVisualizer()

    def _draw(
        self, visualizer: Any, photo: np.ndarray, prediction: Prediction, truth: Sample | None
    ) -> None:
        sample = (
            prediction.sample.clone().set_gt_label(truth["gt_label"])
            if truth
            else prediction.sample
        )
        text = {"size": font_size(photo)}
        visualizer.visualize_cls(photo, sample, draw_pred=not truth, text_cfg=text)
