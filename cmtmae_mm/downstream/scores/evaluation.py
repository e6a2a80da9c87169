"""Scores a model on labelled photos, along `predict`'s path."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.downstream.predictor import Predictor
from cmtmae_mm.downstream.scores.sampling import FEWEST_PHOTOS, error_of
from cmtmae_mm.viz.task_report import Mistake, TaskReport

MISTAKES_SHOWN = 8


class Evaluation(NamedTuple):
    figures: dict[str, Any]  # what `--json` prints
    resampled: np.ndarray  # the first figure, in each resample of the photos
    milliseconds: float  # of the model, for each photo
    report: TaskReport  # still without its text


def evaluation_of(predictor: Predictor, samples: Sequence[Sample]) -> Evaluation:
    task, paths = predictor.task, [Path(sample["img_path"]) for sample in samples]
    task.keeps_scores, predictor.seconds = True, 0
    figures, confusion, errors, resampled = task.score(predictor.predictions(paths), samples)
    milliseconds, first = 1000 * predictor.seconds / len(paths), task.first_figure()
    if len(samples) < FEWEST_PHOTOS:
        resampled = {key: np.empty(0) for key in resampled}
    spreads = {key: error_of(values) for key, values in resampled.items()}
    worst = sorted(filter(errors.get, errors), key=lambda index: -errors[index])[:MISTAKES_SHOWN]
    mistakes = [
        Mistake(str(paths[index]), task.draw(prediction, samples[index]), task.draw(prediction))
        for index in worst
        for prediction in predictor.predictions([paths[index]])
    ]
    report = TaskReport(
        "", [], [], task.classes, confusion, mistakes, task.counted, figures["thresholds"]
    )
    figures |= {"error": spreads[first], "errors": spreads}
    return Evaluation(figures, resampled[first], milliseconds, report)
