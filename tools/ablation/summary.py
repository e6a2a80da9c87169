"""The study's tables and plot."""

import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from ablation.arms import ARMS
from ablation.claims import CLAIMS, Claim, Results, difference

PROBES = {"knn": "k-NN", "linear": "Linear"}
COLUMNS = PROBES | {"davis": "J&F", "minutes": "Minutes"}
AGAINST_TIME = {
    "fast": ("fast-quarter", "fast-half", "fast"),
    "paper": ("both",),
    "pixel MAE": ("pixel-mae",),
}


def tables(results: Results) -> str:
    return "\n".join(filter(None, (arms_table(results), claims_table(results))))


def arms_table(results: Results) -> str:
    """The mean and standard deviation over the seeds."""
    rows = []
    for name, runs in results.items():
        cells = [_mean_and_spread([run[key] for run in runs if key in run]) for key in COLUMNS]
        paper = [str(value or "") for value in (ARMS[name].paper_linear, ARMS[name].paper_davis)]
        rows.append([name, str(len(runs)), *cells, *paper])
    return _markdown(["Arm", "Seeds", *COLUMNS.values(), "Paper's linear", "Paper's J&F"], rows)


def claims_table(results: Results) -> str:
    rows = []
    for claim in CLAIMS:
        if {claim.better, claim.worse} <= results.keys():
            cells = [_judged(results, claim, score) for score in PROBES]
            better, worse = ARMS[claim.better].paper_linear, ARMS[claim.worse].paper_linear
            paper = f"{better - worse:+.1f}" if better and worse else ""
            rows.append([claim.text, f"{claim.better} - {claim.worse}", *cells, paper])
    return _markdown(["Claim", "Arms", *PROBES.values(), "Paper's linear"], rows)


def _mean_and_spread(values: list[float]) -> str:
    if not values:
        return ""
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}"


def _judged(results: Results, claim: Claim, score: str) -> str:
    found = difference(results, claim, score)
    if math.isinf(found.margin):
        return f"{found.points:+.1f}, one seed"
    return f"{found.points:+.1f} ± {found.margin:.1f}, {found.verdict}"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(results: Results, path: Path) -> None:
    """A dot for each run: by arm, and against the time that it took."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    by_arm, by_time = figure.subplots(1, 2)
    names = [name for name, runs in results.items() for _ in runs]
    for (score, label), style in zip(PROBES.items(), ("ko", "C7x"), strict=True):
        values = [run[score] for runs in results.values() for run in runs]
        by_arm.plot(values, names, style, markersize=4, label=label)
    by_arm.set(xlabel="top-1, %")
    by_arm.invert_yaxis()
    for index, (label, arms) in enumerate(AGAINST_TIME.items()):
        points = [[(run["minutes"], run["knn"]) for run in results.get(arm, ())] for arm in arms]
        means = [tuple(map(statistics.mean, zip(*runs, strict=True))) for runs in points if runs]
        by_time.plot([x for x, _ in means], [y for _, y in means], f"C{index}")
        dots = [point for runs in points for point in runs]
        by_time.plot([x for x, _ in dots], [y for _, y in dots], f"C{index}o", label=label)
    by_time.set(xlabel="minutes of training, with the teacher's outputs stored", xlim=(0, None))
    by_time.set(ylabel="k-NN top-1, %")
    for axes in (by_arm, by_time):
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)
