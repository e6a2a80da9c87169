"""Scores as text."""

from typing import Any

NO_SCORE = "There is no score, since no labelled photo that is new to the model could be held out."
SHOWN_THRESHOLDS = (0.1, 0.2, 0.3, 0.5, 0.7, 0.9)


def describe_scores(
    figures: dict[str, Any], headings: dict[str, str], title: str = "On the held-out photos"
) -> str:
    """Returns the overall figures and any table of the classes, under a task's `headings`."""
    overall = {key: figures[key] for key in headings if key in figures}
    main_score = next(iter(overall.values()))
    per_class = figures.get("per_class")
    if main_score is None and not per_class:
        return NO_SCORE

    errors = figures.get("errors", {})
    texts = [f"{headings[key]} {_with_error(overall[key], errors.get(key))}" for key in overall]
    lines = [f"{title}, in percent: {', '.join(texts)}"]
    majority = figures.get("majority")
    if majority and main_score - majority <= (figures["error"] or 0):
        lines.append(
            f"That is {'not clearly' if main_score > majority else 'no'} better than always "
            f"naming the commonest class of these photos, which scores {majority:.1f}."
        )
    if per_class:
        lines += ["", _class_table(per_class, headings)]
    return "\n".join(lines)


def _with_error(value: float | None, error: float | None) -> str:
    return as_cell(value) if error is None else f"{as_cell(value)} +- {error:.1f}"


def _class_table(per_class: dict[str, dict], headings: dict[str, str]) -> str:
    columns = next(iter(per_class.values()))
    rows = [["Class", *(headings.get(key, key.capitalize()) for key in columns)]]
    for name, figures in per_class.items():
        rows.append([name, *map(as_cell, figures.values())])
    return text_table(rows)


def describe_thresholds(thresholds: dict[str, Any]) -> str:
    steps = [thresholds["values"].index(value) for value in SHOWN_THRESHOLDS]
    rows = [["Class", *map(str, SHOWN_THRESHOLDS)]]
    for name, curves in thresholds["per_class"].items():
        precision, recall = curves["precision"], curves["recall"]
        cells = [f"{as_cell(precision[step])} / {as_cell(recall[step])}" for step in steps]
        rows.append([name, *cells])
    return f"Precision / recall at each threshold:\n\n{text_table(rows, width=15)}"


def text_table(rows: list[list[str]], width: int = 13) -> str:
    """Aligns each row's name to the left, and its other cells to the right."""
    name_width = max(len(row[0]) for row in rows)
    return "\n".join(
        name.ljust(name_width) + "".join(cell.rjust(width) for cell in cells)
        for name, *cells in rows
    )


def as_cell(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
