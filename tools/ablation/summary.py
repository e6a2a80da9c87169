"""The study's tables and plot."""

import math
import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ablation.arms import ARMS
from ablation.claims import CLAIMS, Claim, difference, paired_difference, standard_error
from ablation.folder import Results, Samples
from ablation.scores import SHOTS

SCORES = {  # with their titles
    "knn": "k-NN",
    "knn_standardised": "Standardised k-NN",
    "linear": "Linear",
    "few_shot": f"{SHOTS} labels a class",
    "finetuned": "Fine-tuned",
    "davis": "J&F",
}
COLUMNS = SCORES | {"minutes": "Minutes"}
PLOTTED_SCORES = {"knn": "ko", "linear": "C7x"}  # with matplotlib's styles
AGAINST_TIME = {  # the arms that each line joins
    "visible-token loss": ("visible-loss-quarter", "visible-loss-half", "visible-loss"),
    "paper": ("both",),
    "pixel MAE": ("pixel-mae",),
    "from MAE": ("from-mae",),
}
NOTE_ON_SEEDS = "± is the deviation between seeds, and in claims a 95% interval.\n"
NOTE_ON_SAMPLES = "One seed. ± is the sampling error, and in claims a paired 95% interval.\n"


def tables(results: Results, samples: dict[str, Samples]) -> str:
    """Returns both tables. The noise is that between seeds, or with one that between images."""
    has_one_seed = all(len(runs) == 1 for runs in results.values())
    if has_one_seed and samples.keys() == results.keys():
        parts = [arms_table(results, samples), claims_table(results, samples), NOTE_ON_SAMPLES]
    else:
        parts = [arms_table(results, {}), claims_table(results, {}), NOTE_ON_SEEDS]
    return "\n".join(part for part in parts if part)


def arms_table(results: Results, samples: dict[str, Samples]) -> str:
    rows = []
    for name, runs in results.items():
        cells = [_score_cell(runs, samples.get(name, {}), score) for score in COLUMNS]
        arm = ARMS[name]
        paper = [str(arm.paper_linear or ""), str(arm.paper_davis or "")]
        rows.append([name, str(len(runs)), *cells, *paper])
    return _markdown(["Arm", "Seeds", *COLUMNS.values(), "Paper's linear", "Paper's J&F"], rows)


def _score_cell(runs: list[dict[str, float]], samples: Samples, score: str) -> str:
    if score in samples:
        return f"{statistics.fmean(samples[score]):.1f} ± {standard_error(samples[score]):.1f}"
    values = [run[score] for run in runs if score in run]
    if len(values) > 1:
        return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
    return f"{values[0]:.1f}" if values else ""


def claims_table(results: Results, samples: dict[str, Samples]) -> str:
    rows = []
    for claim in CLAIMS:
        if claim.better not in results or claim.worse not in results:
            continue
        cells = [_claim_cell(results, samples, claim, score) for score in SCORES]
        better, worse = ARMS[claim.better].paper_linear, ARMS[claim.worse].paper_linear
        paper = f"{better - worse:+.1f}" if better and worse else ""
        rows.append([claim.text, f"{claim.better} - {claim.worse}", *cells, paper])
    return _markdown(["Claim", "Arms", *SCORES.values(), "Paper's linear"], rows)


def _claim_cell(results: Results, samples: dict[str, Samples], claim: Claim, score: str) -> str:
    arms = claim.better, claim.worse
    for arm in arms:
        if not any(score in run for run in results[arm]):
            return ""
    if samples and all(score in samples[arm] for arm in arms):
        gain = paired_difference(samples, claim, score)
    else:
        gain = difference(results, claim, score)
    if math.isinf(gain.margin):
        return f"{gain.points:+.1f}, one seed"
    return f"{gain.points:+.1f} ± {gain.margin:.1f}, {gain.verdict}"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    """Returns a table without the columns that are empty, or nothing if it has no rows."""
    if not rows:
        return ""
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    rule = ["---"] * len(header)
    lines = []
    for row in (header, rule, *rows):
        cells = [row[column] for column in filled]
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


def plot(results: Results, path: Path) -> None:
    """Draws a dot for each run: by arm, and against the time that it took."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    by_arm, by_time = figure.subplots(1, 2)
    _plot_by_arm(by_arm, results)
    _plot_by_time(by_time, results)
    for axes in (by_arm, by_time):
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    figure.savefig(path, dpi=110)


def _plot_by_arm(axes: Axes, results: Results) -> None:
    named_runs = [(name, run) for name, runs in results.items() for run in runs]
    names = [name for name, _ in named_runs]
    for score, style in PLOTTED_SCORES.items():
        values = [run[score] for _, run in named_runs]
        axes.plot(values, names, style, markersize=4, label=SCORES[score])
    axes.set(xlabel="top-1, %")
    axes.invert_yaxis()


def _plot_by_time(axes: Axes, results: Results) -> None:
    for index, (label, arms) in enumerate(AGAINST_TIME.items()):
        runs_by_arm = [results[arm] for arm in arms if arm in results]
        if not runs_by_arm:
            continue
        mean_minutes = [_mean(runs, "minutes") for runs in runs_by_arm]
        mean_knn = [_mean(runs, "knn") for runs in runs_by_arm]
        axes.plot(mean_minutes, mean_knn, f"C{index}")
        all_runs = [run for runs in runs_by_arm for run in runs]
        minutes, knn = [run["minutes"] for run in all_runs], [run["knn"] for run in all_runs]
        axes.plot(minutes, knn, f"C{index}o", label=label)
    axes.set(xlabel="minutes of training, with the teacher's outputs stored", xlim=(0, None))
    axes.set(ylabel="k-NN top-1, %")


def _mean(runs: list[dict[str, float]], score: str) -> float:
    return statistics.mean(run[score] for run in runs)
