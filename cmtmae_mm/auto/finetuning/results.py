"""Scores a run's model, and writes its report."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from cmtmae_mm.auto.finetuning.labelled import Labelled
from cmtmae_mm.downstream.predictor import Predictor
from cmtmae_mm.downstream.scores.evaluation import evaluation_of
from cmtmae_mm.downstream.scores.tables import describe
from cmtmae_mm.downstream.tasks.classify import SMOOTHING
from cmtmae_mm.engine.hooks.finetune import HISTORY_FILE
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.viz.task_report import TaskReport, write_task_report

FEWEST_JUDGED = 20


class Scored(NamedTuple):
    figures: dict[str, Any]
    resampled: list[float]  # of the first figure
    milliseconds: float | None


def score_and_report(predictor: Predictor, labels: Labelled, report: Path, flips: bool) -> Scored:
    file = predictor.saved.source.with_name(HISTORY_FILE)
    history = json.loads(file.read_bytes()) if file.exists() else []
    scored = Scored({predictor.task.first_figure(): None, "per_class": {}, "error": None}, [], None)
    content = TaskReport("", [], [])
    if labels.val:
        figures, resampled, milliseconds, content = evaluation_of(predictor, labels.val)
        scored = Scored(figures, resampled.tolist(), milliseconds)
    if flips and history and (fact := _at_chance(content.confusion, labels, history[-1]["loss"])):
        warn(f"{fact} If the classes are mirror images, as left and right are, add --no-flip.")
    text = describe(scored.figures)
    write_task_report(report, content._replace(scores=text, notes=labels.notes, history=history))
    return scored


def _at_chance(confusion: Tensor | None, labels: Labelled, loss: float) -> str | None:
    counts = Counter(n for sample in labels.train if isinstance(n := sample.get("gt_label"), int))
    classes = len(labels.classes)
    if len(counts) > 1:
        guessing = _least_loss([counts[label] / len(labels.train) for label in range(classes)])
        knowing = _least_loss([label == 0 for label in range(classes)])
        if loss > knowing + 0.9 * (guessing - knowing):
            return "Training ended at chance."
    if confusion is None:
        return None
    own = confusion[: len(labels.classes), : len(labels.classes)]
    swapped, right = own + own.T, own.diagonal() + own.diagonal()[:, None]
    pairs = ((3 * swapped > 2 * right) & (swapped + right >= FEWEST_JUDGED)).triu(1).nonzero()
    names = [labels.classes[label] for label in pairs[:1].flatten()]
    return f"The model cannot tell {names[0]} from {names[1]}." if names else None


def _least_loss(shares: Sequence[float]) -> float:
    """Of one answer for labels in these shares: the entropy of their smoothed mean."""
    smoothed = [(1 - SMOOTHING) * share + SMOOTHING / len(shares) for share in shares]
    return -sum(share * math.log(share) for share in smoothed)
