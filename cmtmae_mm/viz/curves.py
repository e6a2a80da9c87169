"""The report's charts."""

from collections.abc import Iterator
from typing import NamedTuple

from cmtmae_mm.viz.page import step_axes, svg

History = list[dict[str, float]]


class Chart(NamedTuple):
    title: str
    meaning: str
    series: dict[str, str]  # history key to legend label; one without a label is a prefix


CHARTS = (
    Chart(
        "Loss",
        "Should fall. The terms are weighted and add up to the total. Stage 2 mixes in a second "
        "target, so its level differs from stage 1's.",
        {"loss": "total", "loss_": "", "val_loss": "held out"},
    ),
    Chart(
        "Share of the encoder's gradient",
        "What each weighted term supplies. In stage 2, the student's should stay near alpha; near "
        "1, the encoder has stopped learning from the teacher.",
        {"gradient_share_": "", "alpha": "alpha"},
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


def _present(chart: Chart, history: History) -> dict[str, str]:
    keys = dict.fromkeys(key for row in history for key in row)
    return {
        key: label or key.removeprefix(wanted)
        for wanted, label in chart.series.items()
        for key in keys
        if key == wanted or (not label and key.startswith(wanted))
    }


def draw_charts(history: History) -> Iterator[tuple[Chart, str]]:
    """Each chart that has data, as HTML. Stage 2's steps follow stage 1's."""
    switch = max((row["step"] for row in history if row["stage"] == 1), default=0)
    for chart in CHARTS:
        if not (present := _present(chart, history)):
            continue
        figure = (axes := step_axes("step")).figure
        for colour, (key, label) in enumerate(present.items()):
            for stage in (1, 2):
                rows = [row for row in history if row["stage"] == stage and key in row]
                if rows:
                    steps = [row["step"] + switch * (stage - 1) for row in rows]
                    style = ".-" if len(rows) < 30 else "-"
                    values, width = [row[key] for row in rows], 3 if key == "loss" else 1.3
                    axes.plot(steps, values, style, c=f"C{colour}", lw=width, label=label)
                    label = "_"  # matplotlib leaves it out of the legend
        if history[-1]["stage"] == 2:
            axes.axvspan(switch, switch + max(1, history[-1]["step"]), color="0.94", zorder=0)
        if len(present) > 1:
            axes.set_position((0.16, 0.18, 0.81, 0.66))
            figure.legend(frameon=False, fontsize=8, ncols=3, loc="upper center")
        yield chart, svg(figure, chart.title)
