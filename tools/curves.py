#!/usr/bin/env python
"""Draws the curves of pre-training runs over a reference run's. See docs/study.md."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from cmtmae_mm.errors import UserError
from cmtmae_mm.viz.curves import History
from cmtmae_mm.weights.checkpoints import read_pretraining

REFERENCES = Path(__file__).parents[1] / "docs/study/curves.json"
TITLES = {  # of the history's keys that are drawn
    "loss": "Loss",
    "gradient_share_student": "Momentum term's share of the gradient",
    "effective_rank": "Effective rank",
    "val_knn": "k-NN on --val, %",
}

Curves = dict[str, list[tuple[float, float]]]  # the steps and values of each key


def main(arguments: Sequence[str] | None = None) -> None:
    references = json.loads(REFERENCES.read_bytes())
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--like", nargs="+", choices=references, default=list(references))
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.png")
    options = parser.parse_args(arguments)
    if options.output.exists():
        parser.error(f"{options.output} exists; choose another name")
    runs = {f"reference: {name}": references[name] for name in options.like}
    for folder in options.runs:
        try:
            runs[str(folder)] = curves_of(read_pretraining(folder).record.history)
        except UserError as error:
            parser.error(str(error))
    draw(runs, options.output)


def curves_of(history: History) -> Curves:
    """Returns a run's curves, in which stage 2's steps follow stage 1's."""
    stage1_steps = max((row["step"] for row in history if row["stage"] == 1), default=0)
    curves: Curves = {key: [] for key in TITLES}
    for row in history:
        step = row["step"] if row["stage"] == 1 else stage1_steps + row["step"]
        for key in TITLES.keys() & row.keys():
            curves[key].append((step, round(row[key], 4)))
    return curves


def draw(runs: dict[str, Curves], file: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(2, 2).flat, TITLES.items(), strict=True):
        for name, curves in runs.items():
            steps = [step for step, _ in curves[key]]
            values = [value for _, value in curves[key]]
            label = name.replace("$", r"\$")  # or matplotlib takes it for mathematics
            axes.plot(steps, values, ".-", markersize=3, label=label)
        axes.set(title=title, xlabel="Step")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(file, dpi=90)


if __name__ == "__main__":
    main()
