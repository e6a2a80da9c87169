"""Where the shipped configs are: the wheel holds them in the package, and a checkout beside it."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.with_name("configs")
