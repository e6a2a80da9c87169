#!/usr/bin/env python
"""Draws the curves of pre-training runs over a reference run's. See docs/study.md."""

import json
from argparse import ArgumentParser
from pathlib import Path

from matplotlib.figure import Figure

from cmtmae_mm.viz.curves import History
from cmtmae_mm.weights.checkpoints import read_pretraining

REFERENCES = Path(__file__).parents[1] / "docs/study/curves.json"
SHOWN = {
    "loss": "Loss",
    "gradient_share_student": "Momentum term's share of the gradient",
    "effective_rank": "Effective rank",
    "val_knn": "k-NN on --val, %",
}


def curves_of(history: History) -> dict[str, list[tuple[float, float]]]:
    """The steps and values of each figure. Stage 2's steps follow stage 1's."""
    switch = max((row["step"] for row in history if row["stage"] == 1), default=0)
    return {
        key: [
            (row["step"] + switch * (row["stage"] - 1), round(row[key], 4))
            for row in history
            if key in row
        ]
        for key in SHOWN
    }


def draw(runs: dict[str, dict], file: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(2, 2).flat, SHOWN.items(), strict=True):
        for name, curves in runs.items():
            steps, values = ([point[part] for point in curves[key]] for part in (0, 1))
            axes.plot(steps, values, ".-", markersize=3, label=name.replace("$", r"\$"))
        axes.set(title=title, xlabel="Step")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(file, dpi=90)


def main() -> None:
    references = json.loads(REFERENCES.read_bytes())
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--like", nargs="+", choices=references, default=list(references))
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.png")
    given = parser.parse_args()
    if given.output.exists():
        parser.error(f"{given.output} exists; choose another name")
    runs = {f"reference: {name}": references[name] for name in given.like}
    runs |= {str(run): curves_of(read_pretraining(run).record.history) for run in given.runs}
    draw(runs, given.output)


if __name__ == "__main__":
    main()
