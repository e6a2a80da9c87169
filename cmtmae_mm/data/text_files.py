"""Text files that users write, and CSV files as spreadsheets save and open them."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any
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


DELIMITERS = ",;\t|"
Rows = dict[int, list[str]]  # by line number


def read_rows(file: Path, is_key: Callable[[str], bool]) -> Rows:
    """Those that hold something, split by the delimiter that frees the most cells with `is_key`.

    Where none frees any, each line is a key, a space and the rest, as in mmpretrain's lists.
    """

    def keyed_rows(rows: Rows) -> int:
        return sum(len(row) > 1 and any(map(is_key, row)) for row in rows.values())

    def plausibility(rows: Rows) -> tuple[int, int]:
        return keyed_rows(rows), sum(len(row) > 1 for row in rows.values())

    text = read_text(file, newline="")
    rows = max((_split(text, delimiter, file) for delimiter in DELIMITERS), key=plausibility)
    if keyed_rows(rows):
        return rows
    listed = _split_at_spaces(text, is_key)
    return listed if keyed_rows(listed) else rows


def listed_root(file: Path, first_path: str) -> Path:
    """The folder that a table's paths start from.

    It is the table's own, unless the photos lie as mmpretrain has them: `meta/train.txt` lists
    those of `train/`.
    """
    here = file.parent
    above = Path(os.path.abspath(here)).parent
    places = here, here / file.stem, above / file.stem, above
    return next((place for place in places if os.path.isfile(path_in(place, first_path))), here)


def open_table(path: Path, texts: Iterable[str]) -> IO[str]:
    """For writing. Excel needs a byte-order mark to read any of `texts` beyond ASCII."""
    encoding = "utf-8" if all(map(str.isascii, texts)) else "utf-8-sig"
    return path.open("w", encoding=encoding, errors="surrogateescape", newline="")


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running it as a formula. A number is harmless."""
    return f"'{cell}" if re.match(r"\s*[=+\-@](?![\d.]+$)|\s*[=@]|[\t\r]", cell) else cell


def _split(text: str, delimiter: str, file: Path) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = [_unescaped(cell.strip()) for cell in row]
    except csv.Error as error:
        raise UserError(f"Line {reader.line_num} of {file} is no CSV: {error}.") from None
    return {line: row for line, row in rows.items() if any(row)}


def _split_at_spaces(text: str, is_key: Callable[[str], bool]) -> Rows:
    """A key may hold spaces too, so each line is cut at the first space that ends one."""
    rows = {}
    for number, written in enumerate(text.splitlines(), 1):
        line = written.strip()
        cuts = [
            [line[: space.start()].strip("\"'"), line[space.end() :]]
            for space in re.finditer(r"\s+", line)
        ]
        keyed = [cut for cut in cuts if is_key(cut[0])]
        if keyed:
            rows[number] = keyed[0]
        elif line and not line.startswith("#"):
            rows[number] = line.rsplit(maxsplit=1) if not is_key(line) else [line]
    return rows


def _unescaped(cell: str) -> str:
    """Undoes `as_text`."""
    return re.sub(r"^'(?=[=+\-@])", "", cell)
