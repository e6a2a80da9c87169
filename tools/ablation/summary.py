"""The study's table and plot."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from ablation.arms import ARMS

Results = dict[str, list[dict[str, float]]]  # each arm's scores, by seed
COLUMNS = {"knn": "k-NN", "linear": "Linear", "davis": "DAVIS J&F", "minutes": "Minutes"}


def table(results: Results) -> str:
    """Markdown, with the mean and standard deviation over the seeds."""
    rows = [["Arm", "Seeds", *COLUMNS.values(), "The paper's linear"], ["---"] * (len(COLUMNS) + 3)]
    for name, runs in results.items():
        cells = [_cell([run[key] for run in runs if key in run]) for key in COLUMNS]
        rows.append([name, str(len(runs)), *cells, str(ARMS[name].paper_linear or "")])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cell(values: list[float]) -> str:
    if not values:
        return ""
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}"


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_arm, by_time = figure.subplots(1, 2)
    for (name, runs), marker in zip(results.items(), "osD^v<>pPXh*", strict=False):
        knn = [run["knn"] for run in runs]
        by_arm.plot(knn, [name] * len(runs), marker)
        by_time.plot([run.get("minutes", 0) for run in runs], knn, marker)
    by_arm.set(xlabel="k-NN top-1, %")
    by_arm.invert_yaxis()
    by_time.set(xlabel="minutes of training, without storing the teacher", ylabel="k-NN top-1, %")
    figure.savefig(path, dpi=120)
