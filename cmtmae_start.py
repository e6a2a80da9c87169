"""The `cmtmae` command's entry point.

Importing `cmtmae_mm` registers every component, which takes seconds. So the arguments are first
parsed without it, and help or a mistake is answered at once.
"""

from importlib.util import find_spec
from pathlib import Path
from runpy import run_path


def main() -> int:
    package = Path(find_spec("cmtmae_mm").origin).parent  # type: ignore[arg-type, union-attr]
    run_path(str(package / "cli" / "arguments.py"))["parse"](None)

    from cmtmae_mm import cli

    return cli.main()
