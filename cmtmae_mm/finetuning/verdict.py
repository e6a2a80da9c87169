"""Did the unlabelled photos help? The three models, on the same held-out photos."""

from typing import Any

import numpy as np

from cmtmae_mm.finetuning.run import Scored
from cmtmae_mm.serve.tables import HEADINGS, cell, table
from cmtmae_mm.tasks.scores import error_of

NAMES = {"labels_only": "Labels only", "teacher": "The teacher", "taught": "The taught student"}


def is_clearly_worse(model: Scored, other: Scored, figure: str) -> bool:
    """Whether it trails by more than twice the paired sampling error.

    Only such a gap may choose between two models. To take whichever is ahead would pick the one
    that was lucky on the held-out photos, and flatter its score.
    """
    error = error_of(np.subtract(model.resampled, other.resampled))
    return error is not None and other.figures[figure] - model.figures[figure] > 2 * error


def judge(models: dict[str, Scored], figure: str) -> tuple[str, dict[str, Any]]:
    """The student to keep, and its figures with the verdict. `models` are by NAMES."""
    alone, taught = models["labels_only"], models["taught"]
    scores = {name: own.figures[figure] for name, own in models.items()}
    rows = {
        name: {
            "score": scores[name],
            "error": own.figures["error"],
            "milliseconds": own.milliseconds,
        }
        for name, own in models.items()
    }
    gain = None if scores["taught"] is None else scores["taught"] - scores["labels_only"]
    kept = "labels_only" if is_clearly_worse(taught, alone, figure) else "taught"
    error = error_of(np.subtract(taught.resampled, alone.resampled))
    verdict = {**rows, "figure": figure, "gain": gain, "gain_error": error, "kept": kept}
    others = {name: scores[name] for name in ("labels_only", "teacher")}
    return kept, models[kept].figures | others | {"verdict": verdict}


def describe_verdict(figures: dict[str, Any]) -> list[str]:
    """Nothing for a run without a teacher."""
    if not (verdict := figures.get("verdict")):
        return []
    if (gain := verdict["gain"]) is None:
        return [
            "",
            "Whether the unlabelled photos helped is unknown. The model is the taught student.",
        ]
    rows = [[title, *map(cell, verdict[name].values())] for name, title in NAMES.items()]
    lines = ["", table([["", HEADINGS[verdict["figure"]], "Error", "ms an image"], *rows]), ""]
    error = verdict["gain_error"]
    change = f"{gain:+.1f} points, with a sampling error of {cell(error)}"
    if error is None:
        lines.append(f"Too few photos are held out to judge the change of {gain:+.1f} points.")
    else:
        word = "helped" if gain > 2 * error else f"did not {'clearly ' * (gain > 0)}help"
        lines.append(f"The unlabelled photos {word}: {change}.")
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
