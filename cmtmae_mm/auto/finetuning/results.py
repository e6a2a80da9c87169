"""Scores the best epoch's model along `predict`'s path, and writes the report."""

import json
from pathlib import Path
from typing import Any

from cmtmae_mm.auto.finetuning.labelled import Labelled
from cmtmae_mm.downstream.predictor import Predictor
from cmtmae_mm.downstream.tasks import TASKS
from cmtmae_mm.engine.hooks.finetune import BEST_FILE, HISTORY_FILE
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.viz.task_report import Mistake, TaskReport, write_task_report
from cmtmae_mm.weights.model_file import read_model

MISTAKES_SHOWN = 8
HEADINGS = {key: heading for task in TASKS.values() for key, heading in task.headings.items()}


def score_and_report(training: Path, labels: Labelled, report: Path) -> dict[str, Any]:
    model = read_model(training / BEST_FILE)
    task = (predictor := Predictor(model, trusted=True)).task
    predictor.model.to(best_device())
    paths = [Path(sample["img_path"]) for sample in labels.val]
    figures, confusion, errors = task.score(predictor.predictions(paths), labels.val)
    worst = sorted(filter(errors.get, errors), key=lambda index: -errors[index])[:MISTAKES_SHOWN]
    mistakes = [
        Mistake(str(paths[index]), task.draw(prediction, labels.val[index]), task.draw(prediction))
        for index in worst
        for prediction in predictor.predictions([paths[index]])
    ]
    history = json.loads((training / HISTORY_FILE).read_bytes())
    content = describe(figures), labels.notes, history, model.classes, confusion, mistakes
    write_task_report(report, TaskReport(*content, task.counted))
    return figures


def describe(figures: dict[str, Any]) -> str:
    """The overall figures, and a table of the classes."""
    overall = [f"{HEADINGS[key]} {value:.1f}" for key, value in figures.items() if key in HEADINGS]
    per_class = figures["per_class"]
    columns = [HEADINGS.get(key, key.capitalize()) for key in next(iter(per_class.values()))]
    rows = [["Class", *columns], *([n, *map(_cell, own.values())] for n, own in per_class.items())]
    width = max(len(row[0]) for row in rows)
    table = [f"{name:<{width}}" + "".join(f"{c:>13}" for c in cells) for name, *cells in rows]
    return "\n".join([f"The best epoch, in percent: {', '.join(overall)}", "", *table])


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
