"""One self-contained HTML page about a run."""

import re
from html import escape
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.viz.curves import History, draw_charts
from cmtmae_mm.viz.page import items, picture, write_page

MAX_SKIPPED_SHOWN = 200


class Report(NamedTuple):
    facts: dict[str, str]
    history: History
    picture: Image.Image
    picture_names: list[str]
    skipped: list[str]
    warning: str | None = None


def write_report(path: Path, report: Report) -> None:
    facts = "".join(
        f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>"
        for name, value in report.facts.items()
    )
    charts = "".join(
        f"<figure><h3>{escape(chart.title)}</h3>{image}"
        f"<figcaption>{escape(chart.meaning)}</figcaption></figure>"
        for chart, image in draw_charts(report.history)
    )
    warning = f'<p class="warning">{escape(report.warning)}</p>' if report.warning else ""
    body = f"""{warning}
<table>{facts}</table>
<h2>Curves</h2>
<p class="note">Stage 2 is shaded.</p>
<div class="charts">{charts}</div>
<h2>What the model sees</h2>
<p class="note">Brighter means more attention or more error. Patches of one colour in the last
column have similar features. The rows are:</p>
<ol>{items(report.picture_names)}</ol>
{picture(report.picture, "png", "Attention, mask, error and features for each image")}
<h2>Skipped images: {len(report.skipped):,}</h2>
<ul>{items(report.skipped[:MAX_SKIPPED_SHOWN])}</ul>"""
    write_page(path, "CMT-MAE pre-training report", body)


def add_verdict(path: Path, lines: list[str]) -> None:
    """Puts it under the title, in place of an earlier one."""
    if path.exists():
        page = re.sub(r"(?s)<pre>.*?</pre>", "", path.read_text(encoding="utf-8"))
        text = escape("\n".join(lines))
        write_text(path, page.replace("</h1>", f"</h1><pre>{text}</pre>", 1))
