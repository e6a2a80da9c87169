"""One self-contained HTML page about a run."""

import base64
import io
import re
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cmtmae_mm.viz.curves import History, draw_charts
from cmtmae_mm.weights.atomic import write_text

MAX_SKIPPED_SHOWN = 200
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1160px;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
th { text-align: left; padding-right: 1.5rem; white-space: nowrap; vertical-align: top }
pre { background: #eef3f8; padding: .8rem 1rem; white-space: pre-wrap }
img { max-width: 100% }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 1.5rem }
figure { margin: 0 } h3 { margin: 0; font-size: 1rem } figcaption, .note { color: #555 }
.warning { background: #fde8e6; border-left: 4px solid #c0392b; padding: .6rem 1rem }
"""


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
        f"<figure><h3>{escape(chart.title)}</h3>{_image(svg, 'svg+xml', chart.title)}"
        f"<figcaption>{escape(chart.meaning)}</figcaption></figure>"
        for chart, svg in draw_charts(report.history)
    )
    png = io.BytesIO()
    report.picture.save(png, "PNG")
    warning = f'<p class="warning">{escape(report.warning)}</p>' if report.warning else ""
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>CMT-MAE pre-training report</title>
<style>{STYLE}</style>
<h1>CMT-MAE pre-training report</h1>
{warning}
<table>{facts}</table>
<h2>Curves</h2>
<p class="note">Stage 2 is shaded.</p>
<div class="charts">{charts}</div>
<h2>What the model sees</h2>
<p class="note">Brighter means more attention or more error. Patches of one colour in the last
column have similar features. The rows are:</p>
<ol>{_items(report.picture_names)}</ol>
{_image(png.getvalue(), "png", "Attention, mask, error and features for each image")}
<h2>Skipped images: {len(report.skipped):,}</h2>
<ul>{_items(report.skipped[:MAX_SKIPPED_SHOWN])}</ul>
</html>
"""
    write_text(path, page)


def add_verdict(path: Path, lines: list[str]) -> None:
    """Puts it under the title, in place of an earlier one."""
    if path.exists():
        page = re.sub(r"(?s)<pre>.*?</pre>", "", path.read_text(encoding="utf-8"))
        text = escape("\n".join(lines))
        write_text(path, page.replace("</h1>", f"</h1><pre>{text}</pre>", 1))


def _items(lines: Iterable[str]) -> str:
    return "".join(f"<li>{escape(line)}</li>" for line in lines)


def _image(content: bytes, kind: str, description: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'
