"""One self-contained HTML page about a fine-tuned model."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from mmpretrain.evaluation import ConfusionMatrix
from PIL import Image, ImageOps
from torch import Tensor

from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.viz.page import CHART_INCHES, list_items, page, picture, step_axes, svg

CURVE_TITLES = {"loss": "Training loss", "score": "Validation score, %"}
MAX_THRESHOLD_CURVES = 10
MAX_CONFUSION_CLASSES = 25
MAX_CELL_COUNT = 99_999  # a longer number does not fit a cell of the confusion matrix
MISTAKE_SIZE = (640, 640)


class Mistake(NamedTuple):
    """A photo, drawn with its label and with the model's prediction."""

    name: str
    truth: Image.Image
    prediction: Image.Image


class TaskReport(NamedTuple):
    """What the page shows. A part that is empty is left out."""

    scores: str
    notes: list[str]
    history: list[dict[str, float]]
    classes: Sequence[str] = ()
    confusion: Tensor | None = None
    mistakes: Sequence[Mistake] = ()
    counted: str = "photos"  # in the confusion matrix
    thresholds: dict | None = None  # their `values`, and the precision and recall `per_class`


def write_task_report(path: Path, report: TaskReport) -> None:
    write_text(path, task_report_page(report, "CMT-MAE fine-tuning report"))


def task_report_page(report: TaskReport, title: str) -> str:
    sections = [f"<pre>{escape(report.scores)}</pre>", f"<ul>{list_items(report.notes)}</ul>"]
    if report.history:
        sections.append(_curves_section(report.history))
    if report.thresholds:
        sections.append(_thresholds_section(report.thresholds))
    if report.confusion is not None:
        sections.append(_confusion_section(report.confusion, report.classes, report.counted))
    if report.classes:
        sections.append(_mistakes_section(report.mistakes))
    return page(title, "\n".join(sections))


def _curves_section(history: list[dict[str, float]]) -> str:
    charts = ""
    for key, title in CURVE_TITLES.items():
        rows = [row for row in history if key in row]
        if rows:
            axes = step_axes("epoch")
            axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-")
            charts += f"<figure><h3>{title}</h3>{svg(axes.figure, title)}</figure>"
    return f"""<h2>Curves</h2>
<div class="charts">{charts}</div>"""


def _thresholds_section(thresholds: dict) -> str:
    charts = ""
    for measure in ("precision", "recall"):
        chart = _threshold_chart(thresholds, measure)
        charts += f"<figure><h3>{measure.capitalize()}, %</h3>{chart}</figure>"
    return f"""<h2>Thresholds</h2>
<p class="note">For the first {MAX_THRESHOLD_CURVES} classes at most.</p>
<div class="charts">{charts}</div>"""


def _threshold_chart(thresholds: dict, measure: str) -> str:
    figure = Figure(figsize=CHART_INCHES)
    axes: Any = figure.add_subplot(xlabel="threshold", xlim=(0, 1), ylim=(-2, 102))
    for name, curves in list(thresholds["per_class"].items())[:MAX_THRESHOLD_CURVES]:
        values = np.array(curves[measure], dtype=float)  # None becomes a gap
        # Without the space, a name that starts with an underscore would be left out.
        axes.plot(thresholds["values"], values, label=f" {name}")
    with _any_class_names():
        axes.legend(fontsize="x-small")
        return svg(figure, measure, bbox_inches="tight")


def _confusion_section(counts: Tensor, classes: Sequence[str], counted: str) -> str:
    return f"""<h2>Confusion matrix</h2>
<p class="note">
It counts {counted}, for the {MAX_CONFUSION_CLASSES} most frequent classes at most.</p>
{_confusion(counts, classes)}"""


def _confusion(counts: Tensor, classes: Sequence[str]) -> str:
    """Draws the matrix. A row and column beyond the classes count what matched nothing."""
    frequencies = counts.sum(0) + counts.sum(1)
    shown = frequencies.argsort(descending=True)[:MAX_CONFUSION_CLASSES].sort().values
    all_names = [*classes, "(nothing)"]
    names = [all_names[index] for index in shown]
    cells = counts[shown][:, shown]
    in_percent = cells.max() > MAX_CELL_COUNT
    if in_percent:
        row_totals = counts[shown].sum(1, keepdim=True).clamp(min=1)
        cells = (100 * cells / row_totals).round().long()

    with _any_class_names():
        figure = ConfusionMatrix.plot(
            cells, include_values=True, cmap="Blues", classes=names, colorbar=False, show=False
        )
        axes = figure.axes[0]
        plt.setp(axes.get_xticklabels(), ha="left", rotation_mode="anchor")
        if in_percent:
            axes.set_xlabel("Predicted label, in percent of each row")
        inches = min(11, 2.5 + 0.6 * len(names))
        figure.set_size_inches(inches, inches)
        plt.close(figure)
        return svg(figure, "The confusion matrix", bbox_inches="tight")


@contextmanager
def _any_class_names() -> Iterator[None]:
    """Lets matplotlib draw names with dollar signs, or with glyphs that its font lacks."""
    with plt.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _mistakes_section(mistakes: Sequence[Mistake]) -> str:
    def photo(image: Image.Image, description: str) -> str:
        return picture(ImageOps.contain(image, MISTAKE_SIZE), "jpeg", description)

    pairs = "".join(
        f"<figure>{photo(truth, 'The label')} {photo(prediction, 'The prediction')}"
        f"<figcaption>{escape(name)}</figcaption></figure>"
        for name, truth, prediction in mistakes
    )
    return f"""<h2>The worst mistakes</h2>
<p class="note">The label is on the left, and the prediction on the right.</p>
<div class="pairs">{pairs or "There are none."}</div>"""
