"""Text files that users write."""

import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from cmtmae_mm.errors import UserError, first_line

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".names", ".labels")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


def read_text(path: Path, newline: str | None = None) -> str:
    """`newline` is as for `open`."""
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise UserError(f'{path} is a spreadsheet. Save it as "CSV UTF-8", and give that file.')
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except UnicodeDecodeError:
        if path.suffix.lower() in TEXT_SUFFIXES:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        raise UserError(
            f"{path} is in a format that is not read here. Images need a suffix, and text UTF-8."
        ) from None


def read_json_file(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is no JSON: {first_line(error)}.") from None


def read_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is no XML: {error}.") from None


def read_lines(path: Path) -> dict[int, str]:
    """Those that hold something, trimmed, by their numbers."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return {number: line.strip() for number, line in lines if line.strip()}


def path_in(folder: Path, written: str) -> Path:
    """A path from a file in `folder`, which may have been written on Windows."""
    return folder / written.replace("\\", "/")
