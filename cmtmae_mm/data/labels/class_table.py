"""A CSV of path and label, as spreadsheets save it."""

import csv
import io
import re
from pathlib import Path

from cmtmae_mm.data.labels.names import class_name, lookalikes
from cmtmae_mm.data.sources.folders import SUFFIXES
from cmtmae_mm.data.text import path_in, read_text
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn

DELIMITERS = ",;\t|"
LABEL_HEADINGS = ("label", "labels", "class", "class name", "category", "target")
SPLIT_HEADINGS = ("split", "set", "subset", "is valid")
Rows = dict[int, list[str]]  # by line number


def read_class_table(file: Path) -> dict[Path, str]:
    text = read_text(file)
    rows = max((_split(text, delimiter, file) for delimiter in DELIMITERS), key=_plausibility)
    first = next((line for line, row in rows.items() if any(map(_is_image, row))), None)
    if first is None:
        raise UserError(f"{file} names no image file. Give a path and a label on each line.")
    heading = next((rows[line] for line in reversed(rows) if line < first), [])
    above = {line: row for line, row in rows.items() if line < first}
    rows = {line: row for line, row in rows.items() if line >= first and row != heading}
    paths = next(column for column, cell in enumerate(rows[first]) if _is_image(cell))
    headings = [cell.lower().replace("_", " ") for cell in heading]
    labels = _label_column(file, headings, rows, paths)
    # A row that has one of the classes is no title or heading, though its path is faulty.
    column = (cell for row in rows.values() for cell in row[labels : labels + 1])
    used = {cell for cell in column if cell.lower() not in ("", *LABEL_HEADINGS)}
    rows = {line: row for line, row in above.items() if used & {*row[labels : labels + 1]}} | rows
    width = max(len(heading), len(rows[first]))
    table: dict[Path, str] = {}
    for line, row in rows.items():
        name, label = (row[column] if column < len(row) else "" for column in (paths, labels))
        if not _is_image(name) or not label or any(row[width:]):
            raise UserError(f"Line {line} of {file} is not a path and one label: {row}.")
        if any(map(_holds_later_rows, row)):
            raise UserError(f"The row of {name} in {file} opens a quotation mark. Close it.")
        label = class_name(label, f"Line {line} of {file}")
        if (other := table.setdefault(path_in(file.parent, name), label)) != label:
            raise UserError(f"Line {line} of {file} calls {name} {label!r}, after {other!r}.")
    if alike := lookalikes(set(table.values())):
        raise UserError(f"{file} has {alike}. Spell a class one way.")
    for split in set(headings) & set(SPLIT_HEADINGS):
        warn(f"The column `{split}` in {file} is not read. Give --train and --val a file each.")
    return table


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
    """`predict` puts an apostrophe before what a spreadsheet would take for a formula."""
    return re.sub(r"^'(?=[=+\-@])", "", cell)


def _plausibility(rows: Rows) -> tuple[int, int]:
    wide = [row for row in rows.values() if len(row) > 1]
    return sum(any(map(_is_image, row)) for row in wide), len(wide)


def _is_image(cell: str) -> bool:
    return "." + cell.rpartition(".")[2].lower() in SUFFIXES and "." in cell


def _holds_later_rows(cell: str) -> bool:
    return any(map(_is_image, re.split(f"[{DELIMITERS}\n]", cell.partition("\n")[2])))


def _label_column(file: Path, headings: list[str], rows: Rows, paths: int) -> int:
    exact = [column for column, name in enumerate(headings) if name == "label"]
    named = [column for column, name in enumerate(headings) if name in LABEL_HEADINGS]
    filled = {column for row in rows.values() for column, cell in enumerate(row) if cell}
    for candidates in (exact, named, filled - {paths}):
        if len(candidates) == 1:
            return next(iter(candidates))
    raise UserError(f"{file} needs one column of labels beside the paths. Head it `label`.")
