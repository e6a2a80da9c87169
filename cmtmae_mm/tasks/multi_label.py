"""Any number of classes for each photo."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.labels.classes import read_multi_labels
from cmtmae_mm.labels.samples import (
    Labels,
    LabelSets,
    LeftOut,
    ModelClasses,
    Sample,
    Split,
    read_sets,
)
from cmtmae_mm.tasks.classify import Classify, ClassLabeller
from cmtmae_mm.tasks.config_parts import ConfigParts, ModelChoices
from cmtmae_mm.tasks.predictions import Prediction
from cmtmae_mm.tasks.pseudo_labels import PseudoLabeller
from cmtmae_mm.tasks.scores import TaskScores, ThresholdCounts, mean_ratio, percent, resamples

MULTI_LABEL_HEAD = "MultiLabelLinearClsHead"
USUAL_THRESHOLD = 0.5


class MultiLabelClassification(NamedTuple):
    labels: list[str]  # those that reach the threshold, the likeliest first
    scores: list[float]
    probabilities: dict[str, float]


class MultiLabel(Classify):
    """What `classify --multi-label` runs."""

    name = "multi-label"
    known_by = (MULTI_LABEL_HEAD,)
    headings: ClassVar = {"map": "mAP", "ap": "AP"}
    is_multi_label = True
    export_outputs: ClassVar = {"logits": "(batch, classes)", "activation": "sigmoid"}

    @classmethod
    def read_labels(
        cls, splits: list[Split], left_out: LeftOut, folder: Path, known: ModelClasses | None = None
    ) -> LabelSets:
        return read_sets(read_multi_labels, splits, left_out, known)

    @classmethod
    def pseudo_labeller(cls) -> PseudoLabeller:
        return MultiLabeller()

    def config_parts(
        self, choices: ModelChoices, train: list[Sample], val: list[Sample]
    ) -> ConfigParts:
        loss = {"type": "CrossEntropyLoss", "use_sigmoid": True}
        model = self._model(choices, MULTI_LABEL_HEAD, loss)
        model["data_preprocessor"]["to_onehot"] = True
        return ConfigParts(
            description="a linear head",
            model=model,
            train_steps=choices.photo_steps(is_training=True),
            val_steps=choices.photo_steps(is_training=False),
            curve=self._curve("multi-label/mAP", "mAP", val),
            evaluator={"type": "AveragePrecision"},
            visualization_hook={"type": "VisualizationHook"},
        )

    def ended_at_chance(self, samples: list[Sample], loss: float) -> bool:
        return False

    def decide(self, data_sample: Any) -> Any:
        probabilities = data_sample.pred_score
        labels = [
            label
            for label in probabilities.argsort(descending=True).tolist()
            if probabilities[label] >= self.thresholds.get(label, USUAL_THRESHOLD)
        ]
        return data_sample.set_pred_label(torch.tensor(labels, dtype=torch.long))

    def result(self, prediction: Prediction) -> MultiLabelClassification:
        probabilities = self._probabilities(prediction)
        labels = [self.classes[label] for label in prediction.data_sample.pred_label]
        scores = [probabilities[label] for label in labels]
        return MultiLabelClassification(labels, scores, probabilities)

    def _label_and_score(self, result: Any) -> dict[str, str]:
        scores = (f"{score:.4f}" for score in result.scores)
        return {"label": ";".join(result.labels), "score": ";".join(scores)}

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> TaskScores:
        by_number = {each.number: each.data_sample.pred_score.numpy() for each in predictions}
        # These two have a row for each class, and a column for each photo.
        probabilities = np.stack(list(by_number.values()), 1)
        is_true = _flags([samples[number] for number in by_number], len(self.classes)).T

        as_they_are = np.ones(len(by_number))
        weights = np.vstack([as_they_are, resamples(len(by_number))])
        rows = zip(probabilities, is_true, strict=True)
        aps = np.stack([average_precision(scores, truth, weights) for scores, truth in rows], 1)
        maps = mean_ratio(aps, np.isfinite(aps))

        is_chosen = probabilities >= USUAL_THRESHOLD
        thresholds = ThresholdCounts(self.classes)
        thresholds.add_all(probabilities, is_true)
        wrongness = (abs(probabilities - is_true) * (is_chosen != is_true)).sum(0)
        return TaskScores(
            figures={
                "map": percent(maps[0] / 100),
                "per_class": self._per_class(aps[0], is_chosen, is_true),
                "thresholds": thresholds.figures(),
            },
            wrongness=dict(zip(by_number, wrongness.tolist(), strict=True)),
            resampled={"map": maps[1:]},
        )

    def _per_class(
        self, aps: np.ndarray, is_chosen: np.ndarray, is_true: np.ndarray
    ) -> dict[str, dict]:
        right = (is_chosen & is_true).sum(1)
        with np.errstate(all="ignore"):
            recall = right / is_true.sum(1)
            precision = right / is_chosen.sum(1)
        return {
            name: {
                "images": int(is_true[label].sum()),
                "ap": percent(aps[label]),
                "recall": percent(recall[label]),
                "precision": percent(precision[label]),
            }
            for label, name in enumerate(self.classes)
        }


def average_precision(scores: np.ndarray, is_true: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns one class's AP for each row of `weights`. Equal scores make one step of recall."""
    order = np.argsort(-scores)
    last_of_ties = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    hits = np.cumsum((weights * is_true)[:, order], 1, float)[:, last_of_ties]
    calls = np.cumsum(weights[:, order], 1, float)[:, last_of_ties]
    with np.errstate(all="ignore"):
        return (np.diff(hits, prepend=0) * hits / calls.clip(1)).sum(1) / hits[:, -1]


def _flags(samples: list[Sample], classes: int) -> np.ndarray:
    """Returns whether each sample has each class."""
    flags = np.zeros((len(samples), classes), bool)
    for row, sample in zip(flags, samples, strict=True):
        row[sample["gt_label"]] = True
    return flags


class MultiLabeller(ClassLabeller):
    """The student learns the classes that the teacher names."""

    def samples_from(
        self,
        predictions: Iterable[Prediction],
        photos: list[Sample],
        teacher_classes: list[str],
        real: Labels,
        folder: Path,
    ) -> list[Sample]:
        numbers = [real.classes.index(name) for name in teacher_classes]
        samples = []
        for prediction in predictions:
            labels = sorted(numbers[label] for label in prediction.data_sample.pred_label)
            samples.append(photos[prediction.number] | {"gt_label": labels})
        return samples

    def renumbered(self, sample: Sample, numbers: list[int], folder: Path) -> Sample:
        return sample | {"gt_label": [numbers[label] for label in sample["gt_label"]]}

    def linear_targets(self, samples: list[Sample], classes: list[str]) -> Tensor:
        return torch.from_numpy(_flags(samples, len(classes))).float()
