"""The charts of the pre-training report."""

from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.figure import Figure

from cmtmae_mm.viz.page import step_axes, svg

History = list[dict[str, float]]  # each row has a `stage`, a `step` and some figures

DOTTED_BELOW = 30  # a curve of fewer points shows each of them


class Chart(NamedTuple):
    title: str
    meaning: str
    series: dict[str, str]  # the label of each history key; `*` stands for the rest of a key


CHARTS = (
    Chart(
        "Loss",
        "Should fall. The terms are weighted and add up to the total. Stage 2 mixes in a second "
        "target, so its level differs from stage 1's.",
        {"loss": "total", "loss_*": "*", "val_loss": "held out"},
    ),
    Chart(
        "Share of the encoder's gradient",
        "What each weighted term supplies. In stage 2, the student's should stay near alpha; near "
        "1, the encoder has stopped learning from the teacher.",
        {"gradient_share_*": "*", "alpha": "alpha"},
    ),
    Chart(
        "k-NN top-1, %",
        "Each held-out image is classified by the others; compare it with the largest class's "
        "share. The best sign of useful features, given some hundreds of images and steps.",
        {"val_knn": "plain", "val_knn_standardised": "standardised"},
    ),
    Chart(
        "Feature spread",
        "How much the images' features differ, from 0 to 1. Near 0 means collapse.",
        {"feature_spread": "spread"},
    ),
    Chart(
        "Effective rank",
        "How many directions the features use. Under 2 means collapse.",
        {"effective_rank": "rank"},
    ),
    Chart(
        "Attention agreement",
        "Correlation of the teacher's and the student's attention maps, from -1 to 1.",
        {"attention_agreement": "agreement"},
    ),
    Chart("Learning rate", "A warm-up, then a fall, in each stage.", {"lr": "learning rate"}),
    Chart("Images per second", "Over all processes.", {"images_per_second": "speed"}),
    Chart(
        "Share of time waiting for data",
        "If it is high on a GPU, shrink the files or give the run more CPU cores.",
        {"data_wait": "waiting"},
    ),
)


def draw_charts(history: History) -> Iterator[tuple[Chart, str]]:
    """Yields each chart that has data, with its picture as HTML."""
    for chart in CHARTS:
        legend = _legend(chart, history)
        if legend:
            yield chart, svg(_draw_curves(history, legend), chart.title)


def _legend(chart: Chart, history: History) -> dict[str, str]:
    """Returns a label for each key of the history that the chart shows."""
    keys = dict.fromkeys(key for row in history for key in row)
    legend: dict[str, str] = {}
    for pattern, label in chart.series.items():
        if pattern.endswith("*"):
            prefix = pattern.removesuffix("*")
            legend |= {key: key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
        elif pattern in keys:
            legend[pattern] = label
    return legend


def _draw_curves(history: History, legend: dict[str, str]) -> Figure:
    """Draws each key's curve. Stage 2 follows stage 1, on a shaded ground."""
    axes = step_axes("step")
    stage1_steps = max((row["step"] for row in history if row["stage"] == 1), default=0)
    for colour, (key, label) in enumerate(legend.items()):
        for stage, first_step in ((1, 0), (2, stage1_steps)):
            rows = [row for row in history if row["stage"] == stage and key in row]
            if not rows:
                continue
            axes.plot(
                [first_step + row["step"] for row in rows],
                [row[key] for row in rows],
                ".-" if len(rows) < DOTTED_BELOW else "-",
                color=f"C{colour}",
                linewidth=3 if key == "loss" else 1.3,
                label=label,
            )
            label = "_nolegend_"  # one entry serves both stages

    last = history[-1]
    if last["stage"] == 2:
        axes.axvspan(stage1_steps, stage1_steps + max(1, last["step"]), color="0.94", zorder=0)
    if len(legend) > 1:
        axes.set_position((0.16, 0.18, 0.81, 0.66))  # leaves room above
        axes.figure.legend(frameon=False, fontsize=8, ncols=3, loc="upper center")
    return axes.figure
