"""One self-contained HTML page about a fine-tuned model."""

import warnings
from collections.abc import Sequence
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from mmpretrain.evaluation import ConfusionMatrix
from PIL import Image, ImageOps
from torch import Tensor

from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.viz.page import items, page, picture, step_axes, svg

MOST_CLASSES, MOST_LINES, PICTURE_SIZE = 25, 10, (640, 640)
LARGEST_COUNT = 99_999  # that fits a cell
CURVES = {"loss": "Training loss", "score": "Validation score, %"}


class Mistake(NamedTuple):
    name: str
    truth: Image.Image
    prediction: Image.Image


class TaskReport(NamedTuple):
    scores: str
    notes: list[str]
    history: list[dict[str, float]]
    classes: Sequence[str] = ()
    confusion: Tensor | None = None
    mistakes: Sequence[Mistake] = ()
    counted: str = "photos"  # in the confusion matrix
    thresholds: dict | None = None


def write_task_report(path: Path, report: TaskReport) -> None:
    write_text(path, task_report_page(report, "CMT-MAE fine-tuning report"))


def task_report_page(report: TaskReport, title: str) -> str:
    parts = [f"<pre>{escape(report.scores)}</pre>", f"<ul>{items(report.notes)}</ul>"]
    parts += [_curves(report.history)] if report.history else []
    parts += [_thresholds(report.thresholds)] if report.thresholds else []
    if report.confusion is not None:
        parts.append(f"""<h2>Confusion matrix</h2>
<p class="note">
It counts {report.counted}, for the {MOST_CLASSES} most frequent classes at most.</p>
{_confusion(report.confusion, report.classes)}""")
    parts += [_mistakes(report.mistakes)] if report.classes else []
    return page(title, "\n".join(parts))


def add_verdict(path: Path, lines: list[str]) -> None:
    """At the top of a written report."""
    verdict = escape("\n".join(lines).strip("\n"))
    write_text(
        path, path.read_text(encoding="utf-8").replace("</h1>", f"</h1>\n<pre>{verdict}</pre>", 1)
    )


def _curves(history: list[dict[str, float]]) -> str:
    shown = {key: title for key, title in CURVES.items() if any(key in row for row in history)}
    curves = "".join(
        f"<figure><h3>{title}</h3>{svg(_curve(history, key), title)}</figure>"
        for key, title in shown.items()
    )
    return f"""<h2>Curves</h2>
<div class="charts">{curves}</div>"""


def _thresholds(thresholds: dict) -> str:
    charts = ""
    for key in ("precision", "recall"):
        axes: Any = Figure(figsize=(4.4, 2.6)).add_subplot(
            xlabel="threshold", xlim=(0, 1), ylim=(-2, 102)
        )
        shown = dict(islice(thresholds["per_class"].items(), MOST_LINES))
        lines = [
            axes.plot(thresholds["values"], np.array(own[key], float))[0] for own in shown.values()
        ]
        with plt.rc_context({"text.parse_math": False}), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of missing glyphs
            axes.legend(lines, [f" {name}" for name in shown], fontsize="x-small")
            chart = svg(axes.figure, key, bbox_inches="tight")
        charts += f"<figure><h3>{key.capitalize()}, %</h3>{chart}</figure>"
    return f"""<h2>Thresholds</h2>
<p class="note">For the first {MOST_LINES} classes at most.</p>
<div class="charts">{charts}</div>"""


def _mistakes(worst: Sequence[Mistake]) -> str:
    mistakes = "".join(
        f"<figure>{_photo(truth, 'The label')} {_photo(prediction, 'The prediction')}"
        f"<figcaption>{escape(name)}</figcaption></figure>"
        for name, truth, prediction in worst
    )
    return f"""<h2>The worst mistakes</h2>
<p class="note">The label is on the left, and the prediction on the right.</p>
<div class="pairs">{mistakes or "There are none."}</div>"""


def _curve(history: list[dict[str, float]], key: str) -> Figure:
    axes, rows = step_axes("epoch"), [row for row in history if key in row]
    axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-")
    return axes.figure


def _confusion(counts: Tensor, classes: Sequence[str]) -> str:
    shown = (counts.sum(0) + counts.sum(1)).argsort(descending=True)[:MOST_CLASSES].sort().values
    names = [[*classes, "(nothing)"][index] for index in shown]
    cells = counts[shown][:, shown]
    if in_percent := cells.max() > LARGEST_COUNT:
        cells = (100 * cells / counts[shown].sum(1, keepdim=True).clamp(min=1)).round().long()
    with plt.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of missing glyphs
        figure = ConfusionMatrix.plot(cells, True, "Blues", names, False, False)
        plt.setp(figure.axes[0].get_xticklabels(), ha="left", rotation_mode="anchor")
        if in_percent:
            figure.axes[0].set_xlabel("Predicted label, in percent of each row")
        figure.set_size_inches(2 * [min(11, 2.5 + 0.6 * len(names))])
        plt.close(figure)
        return svg(figure, "The confusion matrix", bbox_inches="tight")


def _photo(image: Image.Image, description: str) -> str:
    return picture(ImageOps.contain(image, PICTURE_SIZE), "jpeg", description)
