"""Scores as text."""

from typing import Any

from cmtmae_mm.tasks import KINDS

HEADINGS = {key: heading for task in KINDS.values() for key, heading in task.headings.items()}
NO_SCORE = "There is no score, since no labelled photo that is new to the model could be held out."
SHOWN_THRESHOLDS = (0.1, 0.2, 0.3, 0.5, 0.7, 0.9)


def describe(figures: dict[str, Any], title: str = "On the held-out photos") -> str:
    """The overall figures, and a table of the classes."""
    if not (per_class := figures["per_class"]):
        return NO_SCORE
    errors, keys = figures.get("errors", {}), [key for key in figures if key in HEADINGS]
    overall = [f"{HEADINGS[key]} {with_error(figures[key], errors.get(key))}" for key in keys]
    columns = [HEADINGS.get(key, key.capitalize()) for key in next(iter(per_class.values()))]
    rows = [["Class", *columns], *([n, *map(cell, own.values())] for n, own in per_class.items())]
    lines = [f"{title}, in percent: {', '.join(overall)}"]
    majority = figures.get("majority")
    if majority and (lead := figures[keys[0]] - majority) <= (figures["error"] or 0):
        lines.append(
            f"That is {'not clearly' if lead > 0 else 'no'} better than always naming the "
            f"commonest class of these photos, which scores {majority:.1f}."
        )
    return "\n".join([*lines, "", table(rows)])


def describe_thresholds(thresholds: dict[str, Any]) -> str:
    shown = [thresholds["values"].index(value) for value in SHOWN_THRESHOLDS]
    rows = [
        [name, *(f"{cell(own['precision'][i])} / {cell(own['recall'][i])}" for i in shown)]
        for name, own in thresholds["per_class"].items()
    ]
    heading = ["Class", *map(str, SHOWN_THRESHOLDS)]
    return f"Precision / recall at each threshold:\n\n{table([heading, *rows], 15)}"


def table(rows: list[list[str]], width: int = 13) -> str:
    first = max(len(row[0]) for row in rows)
    lines = (f"{name:<{first}}" + "".join(f"{c:>{width}}" for c in cells) for name, *cells in rows)
    return "\n".join(lines)


def with_error(value: float | None, error: float | None) -> str:
    return cell(value) if error is None else f"{cell(value)} +- {error:.1f}"


def cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
