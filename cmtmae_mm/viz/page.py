"""The parts of a self-contained HTML page."""

import base64
import io
import re
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from cmtmae_mm.runtime.files import encoded, write_text

REPORT_FILE = "report.html"
CHART_INCHES = (4.4, 2.6)
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1160px;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
th { text-align: left; padding-right: 1.5rem; white-space: nowrap; vertical-align: top }
pre { background: #eef3f8; padding: .8rem 1rem; white-space: pre-wrap }
img { max-width: 100% }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 1.5rem }
.pairs { display: grid; grid-template-columns: repeat(auto-fill, minmax(500px, 1fr)); gap: 1.5rem }
.photos { display: grid; grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)); gap: 1rem }
.pairs img { width: 49% }
figure { margin: 0 } h3 { margin: 0; font-size: 1rem } figcaption, .note { color: #555 }
.warning { background: #fde8e6; border-left: 4px solid #c0392b; padding: .6rem 1rem }
"""


def page(title: str, body: str) -> str:
    """Returns a whole page. Both arguments are HTML."""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{STYLE}</style>
<h1>{title}</h1>
{body}
</html>
"""


def list_items(lines: Iterable[str]) -> str:
    return "".join(f"<li>{escape(line)}</li>" for line in lines)


def picture(image: Image.Image, kind: str, description: str) -> str:
    """Returns an `<img>` that holds the image, as `png` or `jpeg`."""
    return _embedded(encoded(image, kind, compress_level=3), kind, description)


def svg(figure: Figure, description: str, **options: Any) -> str:
    """Returns an `<img>` that holds the figure. `options` go to `savefig`."""
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None}, **options)
    return _embedded(content.getvalue(), "svg+xml", description)


def _embedded(content: bytes, kind: str, description: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def step_axes(label: str) -> Any:
    """Returns the axes of a new chart whose x axis counts steps or epochs."""
    axes = Figure(figsize=CHART_INCHES).add_axes((0.16, 0.18, 0.81, 0.78), xlabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def add_verdict(path: Path, lines: list[str]) -> None:
    """Puts the verdict under the title of a written report, in place of an earlier one."""
    if not path.exists():
        return
    html = re.sub(r"(?s)</h1><pre>.*?</pre>", "</h1>", path.read_text(encoding="utf-8"))
    verdict = escape("\n".join(lines).strip("\n"))
    write_text(path, html.replace("</h1>", f"</h1><pre>{verdict}</pre>", 1))
