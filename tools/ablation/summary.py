"""The study's tables and plot."""

import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from ablation.arms import ARMS, shown
from ablation.claims import CLAIMS, Claim, Results, difference, paired_difference
from ablation.scores import SHOTS, Samples, standard_error

PROBES = {"knn": "k-NN", "linear": "Linear"}
SCORES = {
    "knn": "k-NN",
    "knn_standardised": "Standardised k-NN",
    "linear": "Linear",
    "few_shot": f"{SHOTS} labels a class",
    "finetuned": "Fine-tuned",
    "davis": "J&F",
}
COLUMNS = SCORES | {"minutes": "Minutes"}
AGAINST_TIME = {
    "visible-token loss": ("fast-quarter", "fast-half", "fast"),
    "paper": ("both",),
    "pixel MAE": ("pixel-mae",),
    "from MAE": ("from-mae",),
}


def tables(results: Results, samples: dict[str, Samples]) -> str:
    """The noise is that between seeds. With one seed, it is that between the scored images."""
    if any(len(runs) > 1 for runs in results.values()) or samples.keys() != results.keys():
        note, samples = "± is the deviation between seeds, and in claims a 95% interval.\n", {}
    else:
        note = "One seed. ± is the sampling error, and in claims a paired 95% interval.\n"
    parts = arms_table(results, samples), claims_table(results, samples), note
    return "\n".join(filter(None, parts))


def arms_table(results: Results, samples: dict[str, Samples] | None = None) -> str:
    def cell(name: str, score: str) -> str:
        values = [run[score] for run in results[name] if score in run]
        if own := (samples or {}).get(name, {}).get(score):
            return f"{statistics.fmean(own):.1f} ± {standard_error(own):.1f}"
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return f"{statistics.mean(values):.1f}{spread}" if values else ""

    rows = []
    for name, runs in results.items():
        paper = [str(value or "") for value in (ARMS[name].paper_linear, ARMS[name].paper_davis)]
        rows.append([name, str(len(runs)), *(cell(name, score) for score in COLUMNS), *paper])
    return _markdown(["Arm", "Seeds", *COLUMNS.values(), "Paper's linear", "Paper's J&F"], rows)


def claims_table(results: Results, samples: dict[str, Samples] | None = None) -> str:
    def cell(claim: Claim, score: str) -> str:
        if not all(any(score in run for run in results[arm]) for arm in claim[1:]):
            return ""
        if samples and all(score in samples[arm] for arm in claim[1:]):
            found = paired_difference(samples, claim, score)
        else:
            found = difference(results, claim, score)
        if math.isinf(found.margin):
            return f"{found.points:+.1f}, one seed"
        return f"{found.points:+.1f} ± {found.margin:.1f}, {found.verdict}"

    rows = []
    for claim in CLAIMS:
        if {claim.better, claim.worse} <= results.keys():
            better, worse = ARMS[claim.better].paper_linear, ARMS[claim.worse].paper_linear
            paper = f"{better - worse:+.1f}" if better and worse else ""
            cells = (cell(claim, score) for score in SCORES)
            rows.append([claim.text, f"{claim.better} - {claim.worse}", *cells, paper])
    return _markdown(["Claim", "Arms", *SCORES.values(), "Paper's linear"], rows)


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    """Without the columns that are empty."""
    columns = [
        [name, "---", *cells] for name, *cells in zip(header, *rows, strict=True) if any(cells)
    ]
    lines = zip(*columns, strict=True)
    return "".join(shown(f"| {' | '.join(line)} |\n") for line in lines)


def plot(results: Results, path: Path) -> None:
    """A dot for each run: by arm, and against the time that it took."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    by_arm, by_time = figure.subplots(1, 2)
    names = [shown(name) for name, runs in results.items() for _ in runs]
    for (score, label), style in zip(PROBES.items(), ("ko", "C7x"), strict=True):
        values = [run[score] for runs in results.values() for run in runs]
        by_arm.plot(values, names, style, markersize=4, label=label)
    by_arm.set(xlabel="top-1, %")
    by_arm.invert_yaxis()
    for index, (label, arms) in enumerate(AGAINST_TIME.items()):
        points = [[(run["minutes"], run["knn"]) for run in results.get(arm, ())] for arm in arms]
        means = [tuple(map(statistics.mean, zip(*runs, strict=True))) for runs in points if runs]
        if not means:
            continue
        by_time.plot([x for x, _ in means], [y for _, y in means], f"C{index}")
        dots = [point for runs in points for point in runs]
        by_time.plot([x for x, _ in dots], [y for _, y in dots], f"C{index}o", label=label)
    by_time.set(xlabel="minutes of training, with the teacher's outputs stored", xlim=(0, None))
    by_time.set(ylabel="k-NN top-1, %")
    for axes in (by_arm, by_time):
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    figure.savefig(path, dpi=110)
