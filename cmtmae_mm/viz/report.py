"""One self-contained HTML page about a pre-training run."""

from html import escape
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.viz.curves import History, draw_charts
from cmtmae_mm.viz.page import list_items, page, picture

MAX_SKIPPED_SHOWN = 200


class Report(NamedTuple):
    facts: dict[str, str]  # the table at the top
    history: History
    picture: Image.Image  # from `draw_panels`
    picture_names: list[str]  # of the image in each of its rows
    skipped: list[str]  # a line for each damaged image
    warning: str | None = None


def write_report(path: Path, report: Report) -> None:
    warning = f'<p class="warning">{escape(report.warning)}</p>' if report.warning else ""
    facts = "".join(
        f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>"
        for name, value in report.facts.items()
    )
    charts = "".join(
        f"<figure><h3>{escape(chart.title)}</h3>{image}"
        f"<figcaption>{escape(chart.meaning)}</figcaption></figure>"
        for chart, image in draw_charts(report.history)
    )
    body = f"""{warning}
<table>{facts}</table>
<h2>Curves</h2>
<p class="note">Stage 2 is shaded.</p>
<div class="charts">{charts}</div>
<h2>What the model sees</h2>
<p class="note">Brighter means more attention or more error. Patches of one colour in the last
column have similar features. The rows are:</p>
<ol>{list_items(report.picture_names)}</ol>
{picture(report.picture, "png", "Attention, mask, error and features for each image")}
<h2>Skipped images: {len(report.skipped):,}</h2>
<ul>{list_items(report.skipped[:MAX_SKIPPED_SHOWN])}</ul>"""
    write_text(path, page("CMT-MAE pre-training report", body))
