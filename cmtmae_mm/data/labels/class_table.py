"""A CSV of paths and their labels: in one column, or with a 0/1 column for each class."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.labels.names import class_name, lookalikes, split_name
from cmtmae_mm.data.sources.folders import SUFFIXES
from cmtmae_mm.data.tables import DELIMITERS, Rows, read_rows
from cmtmae_mm.data.text import path_in
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.log import warn

LABEL_HEADINGS = ("label", "labels", "class", "class name", "category", "target")
PATH_WORDS = re.compile(r"path|file|image|img|photo|picture|name|^id$", re.IGNORECASE)
SPLIT_HEADINGS = ("split", "set", "subset", "is valid")
FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
UNLABELLED = "Unlabeled"  # Roboflow's column for the photos that have no class
SEVERAL = "Add --multi-label, or give each photo one class without such marks."


class Row(NamedTuple):
    where: str
    path: Path
    label: str | tuple[str, ...]  # its cell, or the classes whose columns are set
    split: str | None


def read_class_table(file: Path, split: str | None = None) -> dict[Path, str]:
    """Each photo's one class, in all rows or those of a split."""
    rows, table, seen = table_rows(file), {}, dict[str, tuple[Path, str]]()
    cells = {row.label for row in rows if isinstance(row.label, str)}
    for where, path, label, own_split in rows:
        names = label if isinstance(label, tuple) else _several(label, cells) or (label,)
        if len(names) > 1:
            raise UserError(f"{where} has several labels: {', '.join(names)}. {SEVERAL}")
        if not any(names):
            raise UserError(f"{where} has no label. Fill it in, or delete the row.")
        name = class_name(names[0], where)
        path, other = seen.setdefault(os.path.realpath(path), (path, name))
        if other != name:
            raise UserError(f"{where} calls {path.name} {name!r}, after {other!r}.")
        if split in (None, own_split):
            table[path] = name
    if alike := lookalikes({name for _, name in seen.values()}):
        raise UserError(f"{file} has {alike}. Spell a class one way.")
    if spaced := [cell for cell in cells if cells.intersection(_listed(cell, " "))]:
        warn(f"{file} has {some(spaced)}, each taken as one class. For several, add --multi-label.")
    return table


def read_multi_label_table(file: Path, split: str | None = None) -> dict[Path, set[str]]:
    """Each photo's classes, from all of its rows. An empty cell means none."""
    rows, table, paths = table_rows(file), dict[Path, set[str]](), dict[str, Path]()
    cells = {row.label for row in rows if isinstance(row.label, str)}
    separator = _separator(cells)
    for where, path, label, _ in (row for row in rows if split in (None, row.split)):
        if isinstance(label, str):
            label = _parts(label, separator)
        own = table.setdefault(paths.setdefault(os.path.realpath(path), path), set())
        own.update(class_name(name, where) for name in label)
    if alike := lookalikes(set().union(*table.values())):
        raise UserError(f"{file} has {alike}. Spell a class one way.")
    return table


def _separator(cells: set[str]) -> str:
    """The first kind that occurs. Spaces part labels only if one of those also stands alone."""
    for marks in ("[;|]", ","):
        if any(re.search(marks, cell) for cell in cells):
            return marks
    return " " if any(cells.intersection(_listed(cell, " ")) for cell in cells) else ";"


def table_rows(file: Path) -> list[Row]:
    heading, rows, paths = _body(file)
    headings = [_plain(cell) for cell in heading]
    splits = _split_column(headings, rows)
    labels = _label_columns(file, headings, rows, {paths, splits})
    width = len(heading) if len(heading) > 1 else len(next(iter(rows.values())))
    found = []
    for line, row in rows.items():
        where, cells = f"Line {line} of {file}", row + [""] * width
        if not _is_image(cells[paths]) or any(row[width:]):
            raise UserError(f"{where} is not an image's path and its label: {row}.")
        if any(map(_holds_later_rows, row)):
            raise UserError(
                f"The row of {cells[paths]} in {file} opens a quotation mark. Close it."
            )
        label = cells[labels[0]] if len(labels) == 1 else _flagged(heading, cells, labels, where)
        split = None if splits is None else _split(cells[splits], headings[splits], where)
        found.append(Row(where, path_in(file.parent, cells[paths]), label, split))
    if unlabelled := sum(row.label == (UNLABELLED,) for row in found):
        warn(f"Left out the {unlabelled:,} photos that {file} marks as {UNLABELLED}.")
    return [row for row in found if row.label != (UNLABELLED,)]


def _body(file: Path) -> tuple[list[str], Rows, int]:
    """The heading, the rows below it with any faulty ones, and the column of the paths."""
    rows = read_rows(file, _is_image)
    first = next((line for line, row in rows.items() if any(map(_is_image, row))), None)
    if first is None:
        raise UserError(f"{file} names no image file. Give a path and a label on each line.")
    paths = next(column for column, cell in enumerate(rows[first]) if _is_image(cell))
    values = {cell for line, row in rows.items() if line >= first for cell in row} - {""}
    above = [line for line in rows if line < first]

    def is_data(row: list[str]) -> bool:
        """Such a row is no title or heading, though its path is faulty."""
        has_path = re.search(r"[/\\]|\.\w{2,4}$", "".join(row[paths : paths + 1]))
        return sum(map(bool, row)) > 1 and bool(has_path or values & set(row))

    named = [line for line in above if {*map(_plain, rows[line])} & set(LABEL_HEADINGS)]
    titles = [line for line in above if not is_data(rows[line])]
    known = named or [line for line in titles if any(map(PATH_WORDS.search, rows[line]))]
    top = (known or titles or [0])[-1]
    heading = rows.get(top, [])
    if not known and sum(map(bool, heading)) > 1:
        warn(f"Line {top} of {file} is taken for a heading: {heading}.")
    kept = (line for line in rows if line > top or (not known and is_data(rows[line])))
    return heading, {line: rows[line] for line in kept if rows[line] != heading}, paths


def _label_columns(file: Path, headings: list[str], rows: Rows, taken: set) -> list[int]:
    exact = [column for column, name in enumerate(headings) if name == "label"]
    named = [column for column, name in enumerate(headings) if name in LABEL_HEADINGS]
    filled = {column for row in rows.values() for column, cell in enumerate(row) if cell} - taken
    flags = {column for column in filled if _column(rows, column) <= {"", *FLAGS}}
    if not exact and len(flags) > 1 and flags == filled and max(flags) < len(headings):
        return sorted(flags)
    for candidates in (exact, named, filled):
        if len(candidates) == 1:
            return list(candidates)
    raise UserError(
        f"{file} needs one column of labels beside the paths. Head it `label`. Or give it only "
        "the paths and a column of 0 and 1 for each class."
    )


def _split_column(headings: list[str], rows: Rows) -> int | None:
    """`set` and `subset` may mean something else."""
    for column, name in enumerate(headings):
        is_ambiguous = name in ("set", "subset") and not any(map(split_name, _column(rows, column)))
        if name in SPLIT_HEADINGS and not is_ambiguous:
            return column
    return None


def _column(rows: Rows, column: int) -> set[str]:
    return {"".join(row[column : column + 1]).lower() for row in rows.values()}


def _flagged(heading: list[str], cells: list[str], columns: list[int], where: str) -> tuple:
    return tuple(class_name(heading[c], where) for c in columns if FLAGS.get(cells[c].lower()))


def _split(cell: str, heading: str, where: str) -> str:
    if heading == "is valid" and cell.lower() in FLAGS:
        return "val" if FLAGS[cell.lower()] else "train"
    if not (name := split_name(cell)):
        raise UserError(f"{where} has {cell!r} under `{heading}`, which takes train, val or test.")
    return name


def _several(cell: str, cells: set[str]) -> tuple[str, ...]:
    """Its labels, if it lists them. A comma or a space may also lie within one name."""
    if parts := _listed(cell, "[;|]") or (re.fullmatch(r"\[.*\]", cell) and _listed(cell, ",")):
        return parts
    if cells.intersection(parts := _listed(cell, ",")):
        return parts
    return parts if cells.issuperset(parts := _listed(cell, " ")) else ()


def _listed(cell: str, separator: str) -> tuple[str, ...]:
    return parts if len(parts := _parts(cell, separator)) > 1 else ()


def _parts(cell: str, separator: str) -> tuple[str, ...]:
    return tuple(part for text in re.split(separator, cell) if (part := text.strip(" []'\"")))


def _plain(heading: str) -> str:
    return heading.lower().replace("_", " ")


def _is_image(cell: str) -> bool:
    return "." + cell.rpartition(".")[2].lower() in SUFFIXES and "." in cell


def _holds_later_rows(cell: str) -> bool:
    return any(map(_is_image, re.split(f"[{DELIMITERS}\n]", cell.partition("\n")[2])))
