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
DELIMITERS = ",;\t|"
# How a cell starts that a spreadsheet would run. A signed number is harmless.
FORMULA_START = re.compile(r"\s*[=@]|\s*[+\-](?![\d.]+$)|[\t\r]")
FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@])")

Rows = dict[int, list[str]]  # by line number


# Reading text. A byte-order mark is skipped by the codec or the parser.


def read_text(path: Path, newline: str | None = None) -> str:
    """Returns the content of a UTF-8 file. `newline` is as for `open`."""
    suffix = path.suffix.lower()
    if suffix in SPREADSHEET_SUFFIXES:
        raise UserError(f'{path} is a spreadsheet. Save it as "CSV UTF-8", and give that file.')
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except UnicodeDecodeError:
        if suffix in TEXT_SUFFIXES:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        raise UserError(
            f"{path} is in a format that is not read here. Images need a suffix, and text UTF-8."
        ) from None


def read_lines(path: Path) -> dict[int, str]:
    """Returns the lines that are not blank, trimmed, by their numbers."""
    lines = [line.strip() for line in read_text(path).split("\n")]
    return {number: line for number, line in enumerate(lines, 1) if line}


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


# The paths that a text file names.


def path_in(folder: Path, written: str) -> Path:
    """Returns the path that a file in `folder` names, perhaps with the backslashes of Windows."""
    return folder / written.replace("\\", "/")


def listed_root(file: Path, first_path: str) -> Path:
    """Returns the folder that a table's paths start from.

    It is the table's own, unless the photos lie as mmpretrain has them: `meta/train.txt` lists
    those of `train/`.
    """
    here = file.parent
    above = Path(os.path.abspath(here)).parent
    for folder in (here, here / file.stem, above / file.stem, above):
        if os.path.isfile(path_in(folder, first_path)):
            return folder
    return here


# Reading tables.


def read_rows(file: Path, is_key: Callable[[str], bool]) -> Rows:
    """Returns the rows of a table that are not blank.

    The delimiter is the one that leaves the most rows with a key, such as an image's name, in a
    cell of its own. Where none leaves any, a line may be a key, a space and the rest, as in
    mmpretrain's lists.
    """

    def rows_with_key(rows: Rows) -> int:
        return sum(len(row) > 1 and any(map(is_key, row)) for row in rows.values())

    def plausibility(rows: Rows) -> tuple[int, int]:
        rows_split = sum(len(row) > 1 for row in rows.values())
        return rows_with_key(rows), rows_split

    text = read_text(file, newline="")
    candidates = (_split_at_delimiter(text, delimiter, file) for delimiter in DELIMITERS)
    delimited = max(candidates, key=plausibility)
    if rows_with_key(delimited):
        return delimited
    spaced = _split_at_spaces(text, is_key)
    return spaced if rows_with_key(spaced) else delimited


def _split_at_delimiter(text: str, delimiter: str, file: Path) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for written in reader:
            cells = [FORMULA_ESCAPE.sub("", cell.strip()) for cell in written]
            if any(cells):
                rows[reader.line_num] = cells
    except csv.Error as error:
        raise UserError(f"Line {reader.line_num} of {file} is no CSV: {error}.") from None
    return rows


def _split_at_spaces(text: str, is_key: Callable[[str], bool]) -> Rows:
    rows = {}
    for number, line in enumerate(text.splitlines(), 1):
        cells = _key_and_rest(line.strip(), is_key)
        if cells:
            rows[number] = cells
    return rows


def _key_and_rest(line: str, is_key: Callable[[str], bool]) -> list[str]:
    """Cuts a line at the first space that ends a key, since a key may hold spaces too."""
    for space in re.finditer(r"\s+", line):
        start = line[: space.start()].strip("\"'")
        if is_key(start):
            return [start, line[space.end() :]]
    if not line or line.startswith("#"):
        return []
    return [line] if is_key(line) else line.rsplit(maxsplit=1)


# Writing tables.


def open_table(path: Path, texts: Iterable[str]) -> IO[str]:
    """Opens a CSV file for writing, with a byte-order mark if any of `texts` is beyond ASCII.

    Excel misreads such text without the mark. A script that expects none would misread the first
    column's title with it, so a table in ASCII has none.
    """
    encoding = "utf-8" if all(text.isascii() for text in texts) else "utf-8-sig"
    return path.open("w", encoding=encoding, errors="surrogateescape", newline="")


def as_text(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if FORMULA_START.match(cell) else cell
