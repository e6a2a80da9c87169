"""Any number of classes for each photo."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from cmtmae_mm.labels.classes import read_multi_labels
from cmtmae_mm.labels.samples import Known, Labels, LabelSets, LeftOut, Sample, Split, read_sets
from cmtmae_mm.tasks.base import MultiLabelClassification, Prediction, Scores
from cmtmae_mm.tasks.classify import Classify
from cmtmae_mm.tasks.recipe import Choices, Recipe
from cmtmae_mm.tasks.scores import (
    ThresholdCounts,
    average_precision,
    mean_ratio,
    percent,
    resamples,
)

HEAD, USUAL_THRESHOLD = "MultiLabelLinearClsHead", 0.5


class MultiLabel(Classify):
    types: ClassVar = {*Classify.types, HEAD}
    headings: ClassVar = {"map": "mAP"}

    @staticmethod
    def read_labels(
        splits: list[Split], left_out: LeftOut, folder: Path, known: Known | None = None
    ) -> LabelSets:
        return read_sets(read_multi_labels, splits, left_out, known)

    def _loss(self, samples: list[Sample]) -> dict:
        return {"type": "CrossEntropyLoss", "use_sigmoid": True}

    def recipe(self, choices: Choices, samples: list[Sample]) -> Recipe:
        recipe = super().recipe(choices, samples)
        recipe.model["head"]["type"] = HEAD
        recipe.model["data_preprocessor"]["to_onehot"] = True
        curve = {"metric": "multi-label/mAP", "name": "mAP"}
        return recipe._replace(
            evaluator={"type": "AveragePrecision"}, curve=curve, val_evaluator=None
        )

    def decide(self, sample: Any) -> Any:
        ranked = sample.pred_score.argsort(descending=True)
        reached = [
            sample.pred_score[n] >= self.least.get(n, USUAL_THRESHOLD) for n in ranked.tolist()
        ]
        return sample.set_pred_label(ranked[list(map(bool, reached))])

    def result(self, prediction: Prediction) -> MultiLabelClassification:
        named = dict(zip(self.classes, prediction.sample.pred_score.tolist(), strict=True))
        labels = [self.classes[label] for label in prediction.sample.pred_label]
        return MultiLabelClassification(labels, [named[label] for label in labels], named)

    def as_labels(
        self, predictions: Iterable[Prediction], photos: list[Sample], real: Labels, folder: Path
    ) -> list[Sample]:
        return [
            photos[each.number]
            | {"gt_label": sorted(map(real.classes.index, self.result(each).labels))}
            for each in predictions
        ]

    @staticmethod
    def _cells(result: Any) -> tuple[str, str]:
        return ";".join(result.labels), ";".join(f"{score:.4f}" for score in result.scores)

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> Scores:
        found = {each.number: each.sample.pred_score.numpy() for each in predictions}
        scores, labels = np.stack([*found.values()], 1), range(len(self.classes))
        truth = np.array([[label in samples[n]["gt_label"] for n in found] for label in labels])
        weights = np.vstack(
            [np.ones(len(found)), resamples(len(found))]
        )  # first, the photos as they are
        precision = np.stack([average_precision(scores[n], truth[n], weights) for n in labels], 1)
        means, chosen = mean_ratio(precision, np.isfinite(precision)), scores >= USUAL_THRESHOLD
        (thresholds := ThresholdCounts(self.classes)).add_all(scores, truth)
        with np.errstate(all="ignore"):
            shares = [
                precision[0],
                *((chosen & truth).sum(1) / own.sum(1) for own in (truth, chosen)),
            ]
        per_class = {
            name: {"images": int(truth[label].sum())}
            | {
                key: percent(own[label])
                for key, own in zip(("ap", "recall", "precision"), shares, strict=True)
            }
            for label, name in enumerate(self.classes)
        }
        figures = {
            "map": percent(means[0] / 100),
            "per_class": per_class,
            "thresholds": thresholds.figures(),
        }
        errors = (abs(scores - truth) * (chosen != truth)).sum(0).tolist()
        return Scores(figures, None, dict(zip(found, errors, strict=True)), {"map": means[1:]})
