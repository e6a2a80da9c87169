"""CSV files, as spreadsheets save and open them."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from cmtmae_mm.data.text import read_text
from cmtmae_mm.errors import UserError

DELIMITERS = ",;\t|"
Rows = dict[int, list[str]]  # by line number


def read_rows(file: Path, is_key: Callable[[str], bool]) -> Rows:
    """Those that hold something, split by the delimiter that frees the most cells with `is_key`."""

    def plausibility(rows: Rows) -> tuple[int, int]:
        wide = [row for row in rows.values() if len(row) > 1]
        return sum(any(map(is_key, row)) for row in wide), len(wide)

    text = read_text(file)
    return max((_split(text, delimiter, file) for delimiter in DELIMITERS), key=plausibility)


def open_table(path: Path, texts: Iterable[str]) -> IO[str]:
    """For writing. Excel needs a byte-order mark to read any of `texts` beyond ASCII."""
    encoding = "utf-8" if all(map(str.isascii, texts)) else "utf-8-sig"
    return path.open("w", encoding=encoding, errors="surrogateescape", newline="")


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running it as a formula. A number is harmless."""
    return f"'{cell}" if re.match(r"\s*[=+\-@](?![\d.]+$)|\s*[=@]|[\t\r]", cell) else cell


def _split(text: str, delimiter: str, file: Path) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = [_unescaped(cell.strip()) for cell in row]
    except csv.Error as error:
        raise UserError(f"Line {reader.line_num} of {file} is no CSV: {error}.") from None
    return {line: row for line, row in rows.items() if any(row)}


def _unescaped(cell: str) -> str:
    """Undoes `as_text`."""
    return re.sub(r"^'(?=[=+\-@])", "", cell)
