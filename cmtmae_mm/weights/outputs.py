"""An output may replace only an earlier output of its own kind."""

import csv
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from cmtmae_mm.compat import format1
from cmtmae_mm.errors import UserError

SOFTWARE = "cmtmae_mm"  # in the pictures that `show` writes
SELECTION_TITLE = "Photos to label"
FEATURE_KEYS = {"features", "paths"}, {"features", "paths", "encoder", "image_size", "grid", "pool"}
_PARSERS_ERRORS = (csv.Error, zipfile.BadZipFile, Image.DecompressionBombError)


def _is_features(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()} in FEATURE_KEYS


def _is_panels(path: Path) -> bool:
    with Image.open(path) as image:
        return image.info.get("Software") == SOFTWARE or format1.is_shown_sheet(image)


def _is_metrics(path: Path) -> bool:
    """Numbers, or a confusion matrix. Whole numbers alone are more likely a table of classes."""
    values = json.loads(path.read_bytes()).values()
    if values and all(isinstance(value, int) for value in values):
        return False
    return all(set(json.dumps(value)) <= set("0123456789.e+-[], NaN") for value in values)


def _is_selection(path: Path) -> bool:
    """Its page, or its table while no label is filled in."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if path.suffix == ".html":
            return f"<title>{SELECTION_TITLE}</title>" in file.read().splitlines()
        heading, *rows = csv.reader(file)
    return heading == ["path", "label"] and all(row[1:] == [""] for row in rows)


KINDS: dict[str, Callable[[Path], bool]] = {
    "embed": _is_features,
    "select": _is_selection,
    "show": _is_panels,
    "test": _is_metrics,
}


def check_replaceable(path: Path, command: str) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the output a file's name.")
    if not os.path.exists(path):
        return
    try:  # a device or a pipe has no size either
        replaceable = path.is_file() and (not path.stat().st_size or KINDS[command](path))
    except (OSError, ValueError, AttributeError, *_PARSERS_ERRORS):
        replaceable = False
    if not replaceable:
        raise UserError(
            f"{path} exists, and `{command}` did not write it as it is. Choose another name."
        )
