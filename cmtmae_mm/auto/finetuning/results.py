"""Scores the best epoch's model along `predict`'s path, and writes the report."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor

from cmtmae_mm.auto.finetuning.labelled import Labelled
from cmtmae_mm.downstream.predictor import Predictor
from cmtmae_mm.downstream.tasks import TASKS
from cmtmae_mm.engine.hooks.finetune import BEST_FILE, HISTORY_FILE
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.viz.task_report import Mistake, TaskReport, write_task_report
from cmtmae_mm.weights.model_file import read_model

MISTAKES_SHOWN, FEWEST_JUDGED = 8, 20
HEADINGS = {key: heading for task in TASKS.values() for key, heading in task.headings.items()}


def score_and_report(training: Path, labels: Labelled, report: Path, flips: bool) -> dict[str, Any]:
    model = read_model(training / BEST_FILE)
    task = (predictor := Predictor(model, trusted=True)).task
    predictor.model.to(best_device())
    history = json.loads((training / HISTORY_FILE).read_bytes())
    if not labels.val:
        figures: dict[str, Any] = {next(iter(task.headings)): None, "per_class": {}}
        write_task_report(report, TaskReport(describe(figures), labels.notes, history))
        return figures
    paths = [Path(sample["img_path"]) for sample in labels.val]
    figures, confusion, errors = task.score(predictor.predictions(paths), labels.val)
    worst = sorted(filter(errors.get, errors), key=lambda index: -errors[index])[:MISTAKES_SHOWN]
    mistakes = [
        Mistake(str(paths[index]), task.draw(prediction, labels.val[index]), task.draw(prediction))
        for index in worst
        for prediction in predictor.predictions([paths[index]])
    ]
    if flips and (fact := _at_chance(confusion, labels, history[-1]["loss"])):
        warn(f"{fact} If the classes are mirror images, as left and right are, add --no-flip.")
    content = describe(figures), labels.notes, history, model.classes, confusion, mistakes
    write_task_report(report, TaskReport(*content, task.counted))
    return figures


def _at_chance(confusion: Tensor, labels: Labelled, loss: float) -> str | None:
    counts = Counter(sample.get("gt_label") for sample in labels.train)
    shares = [count / len(labels.train) for count in counts.values()]
    if len(shares) > 1 and loss > -0.95 * sum(share * math.log(share) for share in shares):
        return "Training ended at chance."
    own = confusion[: len(labels.classes), : len(labels.classes)]
    swapped, right = own + own.T, own.diagonal() + own.diagonal()[:, None]
    pairs = ((3 * swapped > 2 * right) & (swapped + right >= FEWEST_JUDGED)).triu(1).nonzero()
    names = [labels.classes[label] for label in pairs[:1].flatten()]
    return f"The model cannot tell {names[0]} from {names[1]}." if names else None


def describe(figures: dict[str, Any]) -> str:
    """The overall figures, and a table of the classes."""
    if not figures["per_class"]:
        return "There is no score: the labels are too few to hold any out, so all were trained on."
    overall = [
        f"{HEADINGS[key]} {_cell(value)}" for key, value in figures.items() if key in HEADINGS
    ]
    per_class = figures["per_class"]
    columns = [HEADINGS.get(key, key.capitalize()) for key in next(iter(per_class.values()))]
    rows = [["Class", *columns], *([n, *map(_cell, own.values())] for n, own in per_class.items())]
    width = max(len(row[0]) for row in rows)
    table = [f"{name:<{width}}" + "".join(f"{c:>13}" for c in cells) for name, *cells in rows]
    return "\n".join([f"The best epoch, in percent: {', '.join(overall)}", "", *table])


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
