"""A table of paths and their labels: in columns of names, or a 0/1 column for each class."""

import os
import re
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.sources.folders import SUFFIXES, is_image_file
from cmtmae_mm.data.text_files import DELIMITERS, Rows, listed_root, path_in, read_rows
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.samples import Say, class_name, lookalikes, split_name
from cmtmae_mm.labels.table_columns import (
    FLAGS,
    LABEL_HEADINGS,
    Column,
    LabelSplitter,
    choose_label_columns,
    plain_heading,
    several_in,
)
from cmtmae_mm.runtime.console import warn

PATH_WORDS = re.compile(r"path|file|image|img|photo|picture|name|^id$", re.IGNORECASE)
SPLIT_HEADINGS = ("split", "set", "subset", "is valid")
UNLABELLED = "Unlabeled"  # Roboflow's column for the photos that have no class
SEVERAL = "Add --multi-label, or give each photo one class without such marks."
SEVERAL_COLUMNS = "Add --multi-label, or head the one column of labels `label`."


class Row(NamedTuple):
    where: str
    path: Path
    split: str | None
    cells: tuple[str, ...] = ()  # its filled cells of labels, each of which may list several
    flagged: tuple[str, ...] = ()  # the classes whose columns are set


def read_class_table(
    file: Path, split: str | None = None, known: Collection[str] = (), say: Say = warn
) -> dict[Path, str]:
    """Each photo's one class, in all rows or those of a split."""
    rows = labelled_rows(file, False, known, say)
    cells = {cell for row in rows for cell in row.cells}
    table: dict[Path, str] = {}
    seen: dict[str, tuple[Path, str]] = {}
    for row in rows:
        name = _only_class(row, cells, known)
        path, other = seen.setdefault(os.path.realpath(row.path), (row.path, name))
        if other != name:
            raise UserError(f"{row.where} calls {path.name} {name!r}, after {other!r}.")
        if split in (None, row.split):
            table[path] = name
    _check_spelling(file, {name for _, name in seen.values()})
    if spaced := [cell for cell in cells if " " in cell and cells.intersection(cell.split())]:
        say(f"In {file.name}, each of these is one class: {some(spaced)}.")
    return table


def read_multi_label_table(
    file: Path, split: str | None = None, known: Collection[str] = (), say: Say = warn
) -> dict[Path, set[str]]:
    """Each photo's classes, from all of its rows. An empty cell means none."""
    rows = labelled_rows(file, True, known, say)
    cells = {cell for row in rows for cell in row.cells}
    if cells and all(re.fullmatch(r"\[?[01]([ ,;|]+[01])+\]?", cell) for cell in cells):
        raise UserError(
            f"{file} has a row of 0 and 1 in each cell. Give each class a column, under its name."
        )
    splitter = LabelSplitter(cells, known)
    table: dict[Path, set[str]] = {}
    paths: dict[str, Path] = {}
    parted: dict[str, tuple[str, ...]] = {}
    for row in rows:
        if split not in (None, row.split):
            continue
        path = paths.setdefault(os.path.realpath(row.path), row.path)
        names = table.setdefault(path, set())
        names.update(row.flagged)
        for cell in row.cells:
            parted[cell] = splitter.labels_in(cell, row.where)
            names.update(class_name(name, row.where) for name in parted[cell])
    _check_spelling(file, set().union(*table.values()))
    if readings := _readings(parted):
        say(f"In {file.name}, {readings}.")
    return table


def labelled_rows(
    file: Path, multi_label: bool = False, known: Collection[str] = (), say: Say = warn
) -> list[Row]:
    """`known` are the classes of a model or a training set, which help to decide the columns."""
    rows, columns = read_table(file)
    paths_recur = len({row.path for row in rows}) < len(rows)
    chosen = choose_label_columns(file, columns, multi_label, known, paths_recur)
    if decision := chosen.describe(file):
        say(decision)
    found = []
    for index, row in enumerate(rows):
        if chosen.are_flags:
            headings = [c.heading for c in chosen.read if FLAGS.get(c.cells[index].lower())]
            found.append(row._replace(flagged=tuple(class_name(h, row.where) for h in headings)))
        else:
            cells = (column.cells[index] for column in chosen.read)
            found.append(row._replace(cells=tuple(filter(None, cells))))
    if unlabelled := sum(row.flagged == (UNLABELLED,) for row in found):
        say(f"Left out the {unlabelled:,} photos that {file} marks as {UNLABELLED}.")
    return [row for row in found if row.flagged != (UNLABELLED,)]


def lists_labels(file: Path) -> bool:
    """Whether a text file has labels beside its paths, as a list of a split's photos has not."""
    is_image = partial(_names_image, file.parent)
    rows = read_rows(file, is_image).values()
    return any(len(row) > 1 and any(map(is_image, row)) for row in rows)


def read_table(file: Path) -> tuple[list[Row], list[Column]]:
    """Each row's photo and split, and all the other columns."""
    is_image = cache(partial(_names_image, file.parent))
    heading, lines, paths = _body(file, is_image)
    first_row = next(iter(lines.values()))
    width = len(heading) if len(heading) > 1 else len(first_row)
    heading = heading if len(heading) > 1 else [""] * width
    headings = list(map(plain_heading, heading))
    splits = _split_column(headings, lines)
    root = listed_root(file, "".join(first_row[paths : paths + 1]))
    rows, body = [], []
    for line, written in lines.items():
        where, cells = f"Line {line} of {file}", written + [""] * max(width, paths + 1)
        if not is_image(cells[paths]) or any(written[width:]):
            raise UserError(f"{where} is not an image's path and its label: {written}.")
        others = cells[:paths] + cells[paths + 1 :]
        if any(map(_holds_later_rows, others)):
            raise UserError(
                f"The row of {cells[paths]} in {file} opens a quotation mark. Close it."
            )
        split = None if splits is None else _split(cells[splits], headings[splits], where)
        rows.append(Row(where, path_in(root, cells[paths]), split))
        body.append(cells)
    rest = (index for index in range(width) if index not in (paths, splits))
    return rows, [Column(heading[i], [cells[i] for cells in body], i + 1) for i in rest]


def _only_class(row: Row, cells: set[str], known: Collection[str]) -> str:
    names = list(row.flagged)
    for cell in row.cells:
        names += [cell] if cell in known else several_in(cell, cells) or [cell]
    if len(set(names)) > 1:
        cure = SEVERAL_COLUMNS if row.flagged else SEVERAL
        raise UserError(f"{row.where} has several labels: {', '.join(names)}. {cure}")
    if not names:
        raise UserError(f"{row.where} has no label. Fill it in, or delete the row.")
    return class_name(names[0], row.where)


def _check_spelling(file: Path, classes: set[str]) -> None:
    if alike := lookalikes(classes):
        raise UserError(f"{file} has {alike}. Spell a class one way.")


def _readings(parted: dict[str, tuple[str, ...]]) -> str:
    """An example of a cell that was parted, and of a name that might have been."""
    several = [f"{cell!r} is {len(own)} labels" for cell, own in parted.items() if len(own) > 1]
    names = sorted({name for own in parted.values() for name in own})
    whole = [f"{name!r} is one label" for name in names if re.search("[ ,]", name)]
    return ", and ".join(several[:1] + whole[:1])


def _body(file: Path, is_image: Callable[[str], bool]) -> tuple[list[str], Rows, int]:
    """The heading, the rows below it with any faulty ones, and the column of the paths."""
    rows = read_rows(file, is_image)
    first = next((line for line, row in rows.items() if any(map(is_image, row))), None)
    if first is None:
        raise UserError(f"{file} names no image file. Give a path and a label on each line.")
    paths = next(column for column, cell in enumerate(rows[first]) if is_image(cell))
    values = {cell for line, row in rows.items() if line >= first for cell in row} - {""}
    above = [line for line in rows if line < first]

    def is_data(row: list[str]) -> bool:
        """Such a row is no title or heading, though its path is faulty."""
        has_path = re.search(r"[/\\]|\.\w{2,4}$", "".join(row[paths : paths + 1]))
        return sum(map(bool, row)) > 1 and bool(has_path or values & set(row))

    named = [line for line in above if {*map(plain_heading, rows[line])} & set(LABEL_HEADINGS)]
    titles = [line for line in above if not is_data(rows[line])]
    known = named or [line for line in titles if any(map(PATH_WORDS.search, rows[line]))]
    top = (known or titles or [0])[-1]
    heading = rows.get(top, [])
    if not known and sum(map(bool, heading)) > 1:
        warn(f"Line {top} of {file} is taken for a heading: {heading}.")
    kept = (line for line in rows if line > top or (not known and is_data(rows[line])))
    return heading, {line: rows[line] for line in kept if rows[line] != heading}, paths


def _split_column(headings: list[str], rows: Rows) -> int | None:
    """`set` and `subset` may mean something else."""
    for column, name in enumerate(headings):
        is_ambiguous = name in ("set", "subset") and not any(map(split_name, _column(rows, column)))
        if name in SPLIT_HEADINGS and not is_ambiguous:
            return column
    return None


def _column(rows: Rows, column: int) -> set[str]:
    return {"".join(row[column : column + 1]).lower() for row in rows.values()}


def _split(cell: str, heading: str, where: str) -> str:
    if heading == "is valid" and cell.lower() in FLAGS:
        return "val" if FLAGS[cell.lower()] else "train"
    if not (name := split_name(cell)):
        raise UserError(f"{where} has {cell!r} under `{heading}`, which takes train, val or test.")
    return name


def _names_image(folder: Path, cell: str) -> bool:
    """A DICOM file needs no suffix, and is told by its content."""
    return _has_image_suffix(cell) or is_image_file(path_in(folder, cell))


def _has_image_suffix(cell: str) -> bool:
    return "." + cell.rpartition(".")[2].lower() in SUFFIXES and "." in cell


def _holds_later_rows(cell: str) -> bool:
    return any(map(_has_image_suffix, re.split(f"[{DELIMITERS}\n]", cell.partition("\n")[2])))
