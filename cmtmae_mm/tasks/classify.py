"""One class for each photo."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from mmpretrain.evaluation import ConfusionMatrix
from mmpretrain.models import LabelSmoothLoss
from mmpretrain.registry import MODELS
from mmpretrain.visualization import UniversalVisualizer
from torch import Tensor

from cmtmae_mm.labels.classes import read_classes
from cmtmae_mm.labels.holdout import classes_in
from cmtmae_mm.labels.samples import (
    Labels,
    LabelSets,
    LeftOut,
    ModelClasses,
    Sample,
    Split,
    read_sets,
)
from cmtmae_mm.runtime.outputs import OutputFolder
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.config_parts import ConfigParts, ModelChoices
from cmtmae_mm.tasks.exports import ExportJob, export_classifier, export_logits
from cmtmae_mm.tasks.predictions import (
    Prediction,
    Threshold,
    Thresholds,
    Writer,
    font_size,
    predictions_table,
    thresholds_of,
    winning_class,
)
from cmtmae_mm.tasks.pseudo_labels import PseudoLabeller
from cmtmae_mm.tasks.scores import TaskScores, ThresholdCounts, mean_ratio, percent, resamples
from cmtmae_mm.tasks.views import View, photo_views
from cmtmae_mm.weights.spec import EncoderSpec

LABEL_SMOOTHING = 0.1
MOST_BOOST = 5  # much more would let a smoothed label's remainder outweigh the right class
MOST_SOFT_CLASSES = 200  # with more, only a teacher's choice is stored
CHANCE = 0.9  # of the way from a perfect model's loss to a blind one's


class Classification(NamedTuple):
    label: str | None  # None if no class reaches the threshold
    score: float  # its probability, or else the likeliest class's
    probabilities: dict[str, float]


class Classify(Task):
    name = "classify"
    known_by: ClassVar[tuple[str, ...]] = ("ImageClassifier",)
    headings: ClassVar = {"top1": "Top-1", "balanced": "Balanced"}
    other_types = (
        "CenterCrop",
        "ClsBatchNormNeck",
        "ClsDataPreprocessor",
        "CutMix",
        "GlobalAveragePooling",
        "LabelSmoothLoss",
        "LinearClsHead",
        "LogitAdjustedLoss",
        "Mixup",
        "PackInputs",
        "ResizeEdge",
        "TruncNormal",
    )
    is_multi_label = False
    writes_probabilities = True
    export_formats = ("timm", "transformers", "onnx")
    export_outputs: ClassVar = {"logits": "(batch, classes)", "activation": "softmax"}

    # Labels.

    @classmethod
    def read_labels(
        cls, splits: list[Split], left_out: LeftOut, folder: Path, known: ModelClasses | None = None
    ) -> LabelSets:
        return read_sets(read_classes, splits, left_out, known)

    def views(self, samples: list[Sample], spec: EncoderSpec) -> Iterator[View]:
        return photo_views(samples, len(self.classes), spec)

    @classmethod
    def pseudo_labeller(cls) -> PseudoLabeller:
        return ClassLabeller()

    # Training.

    def config_parts(
        self, choices: ModelChoices, train: list[Sample], val: list[Sample]
    ) -> ConfigParts:
        loss = {
            "type": "LogitAdjustedLoss",
            "counts": self._photos_of_classes(train),
            "label_smooth_val": LABEL_SMOOTHING,
        }
        recall = {
            "type": "SingleLabelMetric",
            "items": ["recall"],
            "num_classes": len(self.classes),
        }
        return ConfigParts(
            description="a linear head",
            model=self._model(choices, "LinearClsHead", loss),
            train_steps=choices.photo_steps(is_training=True),
            val_steps=choices.photo_steps(is_training=False),
            curve=self._curve("single-label/recall", "balanced", val),
            evaluator={"type": "Accuracy"},
            val_evaluator=recall,
            visualization_hook={"type": "VisualizationHook"},
        )

    def _model(self, choices: ModelChoices, head: str, loss: dict[str, Any]) -> dict[str, Any]:
        classes = len(self.classes)
        return {
            "type": "ImageClassifier",
            "data_preprocessor": {"num_classes": classes, "to_rgb": True, **choices.statistics},
            **choices.pooled_parts(),
            "head": {
                "type": head,
                "num_classes": classes,
                "in_channels": choices.spec.width,
                "loss": loss,
                "init_cfg": {"type": "TruncNormal", "layer": "Linear", "std": 2e-5},
            },
        }

    def _curve(self, metric: str, name: str, val: list[Sample]) -> dict[str, Any]:
        curve: dict[str, Any] = {"metric": metric, "name": name}
        if val:  # mmpretrain's means count a class that is absent as zero
            present = set().union(*map(classes_in, val))
            curve["factor"] = len(self.classes) / len(present)
        return curve

    def _photos_of_classes(self, samples: list[Sample]) -> list[int]:
        counts = Counter(sample["gt_label"] for sample in samples)
        return [counts[label] for label in range(len(self.classes))]

    def ended_at_chance(self, samples: list[Sample], loss: float) -> bool:
        counts = self._photos_of_classes(samples)
        if np.count_nonzero(counts) < 2:
            return False
        blind = _smoothed_entropy([count / len(samples) for count in counts])
        perfect = _smoothed_entropy([1] + [0] * (len(counts) - 1))
        return loss > perfect + CHANCE * (blind - perfect)

    # Predictions.

    def read_threshold(self, threshold: Threshold) -> Thresholds:
        return thresholds_of(threshold, self.classes)

    def decide(self, data_sample: Any) -> Any:
        label, is_chosen = winning_class(data_sample.pred_score, self.thresholds)
        return data_sample.set_pred_label(label.view(1) if is_chosen else label.new_empty(0))

    def result(self, prediction: Prediction) -> Any:
        probabilities = self._probabilities(prediction)
        chosen = prediction.data_sample.pred_label.tolist()
        if not chosen:
            return Classification(None, max(probabilities.values()), probabilities)
        label = self.classes[chosen[0]]
        return Classification(label, probabilities[label], probabilities)

    def _probabilities(self, prediction: Prediction) -> dict[str, float]:
        return dict(zip(self.classes, prediction.data_sample.pred_score.tolist(), strict=True))

    @contextmanager
    def writer(
        self, output: OutputFolder, names: Sequence[str], probabilities: bool = False
    ) -> Iterator[Writer]:
        def write(prediction: Prediction) -> None:
            result = self.result(prediction)
            cells = self._label_and_score(result)
            if probabilities:
                for name, probability in result.probabilities.items():
                    column = f"p({name})" if name in ("path", "label", "score") else name
                    cells[column] = f"{probability:.4f}"
            table.add(names[prediction.number], cells)

        with predictions_table(output, self.predictions_name, chain(names, self.classes)) as table:
            yield write

    def _label_and_score(self, result: Any) -> dict[str, str]:
        return {"label": result.label or "", "score": f"{result.score:.4f}"}

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> TaskScores:
        by_number = {each.number: each.data_sample.pred_score for each in predictions}
        probabilities = torch.stack(list(by_number.values()))
        truth = [samples[number]["gt_label"] for number in by_number]
        predicted = probabilities.argmax(1)
        confusion = ConfusionMatrix.calculate(predicted, truth, len(self.classes))

        is_true = np.equal.outer(truth, range(len(self.classes)))
        thresholds = ThresholdCounts(self.classes)
        thresholds.add_all(probabilities.numpy().T, is_true.T)

        weights = resamples(len(truth))
        hits = (weights * (predicted.numpy() == truth)) @ is_true
        wrongness = probabilities.amax(1) - probabilities[range(len(truth)), truth]
        return TaskScores(
            figures=self._figures(confusion) | {"thresholds": thresholds.figures()},
            wrongness=dict(zip(by_number, wrongness.tolist(), strict=True)),
            confusion=confusion,
            resampled={
                "top1": 100 * hits.sum(1) / len(truth),
                "balanced": mean_ratio(hits, weights @ is_true),
            },
        )

    def _figures(self, confusion: Tensor) -> dict[str, Any]:
        right = confusion.diagonal().double()
        photos = confusion.sum(1)
        recall = right / photos
        precision = right / confusion.sum(0)
        per_class = {
            name: {
                "images": int(photos[label]),
                "recall": percent(recall[label]),
                "precision": percent(precision[label]),
            }
            for label, name in enumerate(self.classes)
        }
        return {
            "top1": percent(right.sum() / photos.sum()),
            "balanced": percent(recall.nanmean()),
            "majority": percent(int(photos.max()) / int(photos.sum())),
            "per_class": per_class,
        }

    @cached_property
    def _visualizer(self) -> Any:
        visualizer = UniversalVisualizer()
        visualizer.dataset_meta = {"classes": self.classes}
        return visualizer

    def _draw(self, canvas: np.ndarray, prediction: Prediction, truth: Sample | None) -> np.ndarray:
        shown = prediction.data_sample
        if truth:
            shown = shown.clone().set_gt_label(truth["gt_label"])
        text = {"size": font_size(canvas)}
        self._visualizer.visualize_cls(canvas, shown, draw_pred=not truth, text_cfg=text)
        return self._visualizer.get_image()

    def export(self, job: ExportJob) -> float:
        if job.to == "onnx":
            return export_logits(job)
        return export_classifier(job, self.is_multi_label)


def _smoothed_entropy(shares: Sequence[float]) -> float:
    """Returns the least loss of one fixed answer, for smoothed labels in these shares."""
    smoothed = [(1 - LABEL_SMOOTHING) * share + LABEL_SMOOTHING / len(shares) for share in shares]
    return -sum(share * math.log(share) for share in smoothed)


@MODELS.register_module()
class LogitAdjustedLoss(LabelSmoothLoss):
    """Training handicaps the rare classes, so the model's own logits favour them.

    Args:
        counts: The number of training samples in each class.
        power: A class that is n times rarer than the commonest gains n ** `power` in odds.
    """

    handicap: Tensor

    def __init__(self, counts: Sequence[int], power: float = 0.5, **smoothing: Any) -> None:
        super().__init__(**smoothing)
        boost = (max(counts) / torch.tensor(counts).clamp_min(1)) ** power
        self.register_buffer("handicap", boost.clamp_max(MOST_BOOST).log(), persistent=False)

    def forward(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(logits - self.handicap, *args, **kwargs)


class ClassLabeller(PseudoLabeller):
    """The student learns the teacher's probabilities."""

    most_photos_on_cpu = 5_000
    most_photos_on_gpu = 100_000
    teacher_patches = (64, 256)
    fits_linear_head = True

    def samples_from(
        self,
        predictions: Iterable[Prediction],
        photos: list[Sample],
        teacher_classes: list[str],
        real: Labels,
        folder: Path,
    ) -> list[Sample]:
        columns = [teacher_classes.index(name) for name in real.classes]
        samples = []
        for prediction in predictions:
            name = teacher_classes[int(prediction.data_sample.pred_label)]
            sample = photos[prediction.number] | {"gt_label": real.classes.index(name)}
            if len(columns) <= MOST_SOFT_CLASSES:
                probabilities = prediction.data_sample.pred_score[columns].tolist()
                sample["gt_score"] = [round(probability, 4) for probability in probabilities]
            samples.append(sample)
        return samples

    def renumbered(self, sample: Sample, numbers: list[int], folder: Path) -> Sample:
        return sample | {"gt_label": numbers[sample["gt_label"]]}

    def in_one_form(self, samples: list[Sample], classes: list[str]) -> list[Sample]:
        """Beside a teacher's probabilities, a real label becomes such a row too."""
        if not any("gt_score" in sample for sample in samples):
            return samples
        one_hot = np.eye(len(classes)).tolist()
        return [{"gt_score": one_hot[sample["gt_label"]]} | sample for sample in samples]

    def linear_targets(self, samples: list[Sample], classes: list[str]) -> Tensor:
        return torch.tensor([sample["gt_label"] for sample in samples])
