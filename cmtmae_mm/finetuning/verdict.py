"""Whether the unlabelled photos helped, from three models' scores on the same held-out photos."""

from typing import Any

import numpy as np

from cmtmae_mm.finetuning.run import RunScores
from cmtmae_mm.serve.tables import as_cell, text_table
from cmtmae_mm.tasks.scores import sampling_error

MODEL_TITLES = {
    "labels_only": "Labels only",
    "teacher": "The teacher",
    "taught": "The taught student",
}
CLEAR_GAP = 2  # in paired sampling errors


def judge_teaching(
    labels_only: RunScores, teacher: RunScores, taught: RunScores, figure: str
) -> dict[str, Any]:
    """Returns the figures of the student to keep, with the `verdict` that names it."""
    models = {"labels_only": labels_only, "teacher": teacher, "taught": taught}
    verdict: dict[str, Any] = {
        name: {
            "score": model.figures[figure],
            "error": model.figures["error"],
            "milliseconds": model.milliseconds,
        }
        for name, model in models.items()
    }
    is_scored = taught.figures[figure] is not None
    kept = "labels_only" if is_clearly_worse(taught, labels_only, figure) else "taught"
    verdict |= {
        "figure": figure,
        "gain": taught.figures[figure] - labels_only.figures[figure] if is_scored else None,
        "gain_error": _paired_error(taught, labels_only),
        "kept": kept,
    }
    return models[kept].figures | {
        "labels_only": labels_only.figures[figure],
        "teacher": teacher.figures[figure],
        "verdict": verdict,
    }


def is_clearly_worse(model: RunScores, other: RunScores, figure: str) -> bool:
    """Whether the model trails the other by more than twice the paired sampling error.

    Only such a gap may choose between two models. To take whichever is ahead would pick the one
    that was lucky on the held-out photos, and flatter its score.
    """
    error = _paired_error(model, other)
    return error is not None and other.figures[figure] - model.figures[figure] > CLEAR_GAP * error


def _paired_error(model: RunScores, other: RunScores) -> float | None:
    return sampling_error(np.subtract(model.resampled, other.resampled))


def describe_verdict(figures: dict[str, Any], headings: dict[str, str]) -> list[str]:
    """Returns the verdict's lines, of which a run without a teacher has none."""
    verdict = figures.get("verdict")
    if not verdict:
        return []
    if verdict["gain"] is None:
        return [
            "",
            "Whether the unlabelled photos helped is unknown. The model is the taught student.",
        ]

    rows = [["", headings[verdict["figure"]], "Error", "ms an image"]]
    rows += [[title, *map(as_cell, verdict[name].values())] for name, title in MODEL_TITLES.items()]
    lines = ["", text_table(rows), "", _describe_gain(verdict["gain"], verdict["gain_error"])]
    if verdict["kept"] == "labels_only":
        lines.append("The model is the one from the labels only, which is clearly better.")
    else:
        lines.append("The model is the taught student.")
    if verdict.get("adapted"):
        lines.append("The teacher was first adapted to the photos.")
    if figures["teacher"] <= figures["labels_only"]:
        lines.append(
            "The teacher does not lead on these photos. Try more labels, or another --teacher."
        )
    return lines


def _describe_gain(gain: float, error: float | None) -> str:
    if error is None:
        return f"Too few photos are held out to judge the change of {gain:+.1f} points."
    if gain > CLEAR_GAP * error:
        outcome = "helped"
    elif gain > 0:
        outcome = "did not clearly help"
    else:
        outcome = "did not help"
    return (
        f"The unlabelled photos {outcome}: {gain:+.1f} points, "
        f"with a sampling error of {error:.1f}."
    )
