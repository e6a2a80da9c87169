"""Reads a table of photos and their classes: in columns of names, or a 0/1 column for each."""

import os
import re
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.sources.folders import SUFFIXES, is_image_file
from cmtmae_mm.data.text_files import DELIMITERS, Rows, listed_root, path_in, read_rows
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.names import class_name, describe_lookalikes, split_name
from cmtmae_mm.labels.samples import Say
from cmtmae_mm.labels.table_cells import CellSplitter, obvious_labels
from cmtmae_mm.labels.table_columns import (
    FLAG_VALUES,
    LABEL_HEADINGS,
    ROBOFLOW_TABLE,
    Column,
    choose_label_columns,
    plain_heading,
)
from cmtmae_mm.runtime.console import warn

PATH_HEADING = re.compile(r"path|file|image|img|photo|picture|name|^id$", re.IGNORECASE)
LOOKS_LIKE_PATH = re.compile(r"[/\\]|\.\w{2,4}$")
FLAG_VECTOR = re.compile(r"\[?[01]([ ,;|]+[01])+\]?")  # such as `0 1 0`, in one cell
ROBOFLOW_UNLABELLED = "Unlabeled"  # its column for the photos that have no class


class TableRow(NamedTuple):
    where: str  # names the row in a message
    photo: Path
    split: str | None
    cells: tuple[str, ...] = ()  # its filled cells of labels, each of which may list several
    flagged: tuple[str, ...] = ()  # the classes whose columns are set

    def is_in(self, split: str | None) -> bool:
        """Tells whether the row is in this split. None stands for the whole table."""
        return split is None or split == self.split


class _Table(NamedTuple):
    rows: list[TableRow]  # without their labels
    columns: list[Column]  # all but those of the paths and the splits


class _Body(NamedTuple):
    heading: list[str]  # a cell for each column, all empty in a table without a heading
    rows: Rows  # the faulty ones too
    path_column: int


def table_or_folder(source: Path) -> Path:
    """Returns Roboflow's table if `source` is a folder with one, and else `source`."""
    table = source / ROBOFLOW_TABLE
    return table if table.is_file() else source


def read_class_table(
    file: Path, split: str | None = None, known: Collection[str] = (), say: Say = warn
) -> dict[Path, str]:
    """Returns each photo's one class, in all rows or those of a split.

    `known` are the classes of a model or a training set, which settle what the table leaves open.
    """
    rows = labelled_rows(file, multi_label=False, known=known, say=say)
    cells = {cell for row in rows for cell in row.cells}
    first_spelling: dict[str, Path] = {}  # of each photo's real path
    all_names: dict[Path, str] = {}  # in any split
    names_in_split: dict[Path, str] = {}
    for row in rows:
        name = _only_class(row, cells, known)
        photo = first_spelling.setdefault(os.path.realpath(row.photo), row.photo)
        earlier = all_names.setdefault(photo, name)
        if earlier != name:
            raise UserError(f"{row.where} calls {photo.name} {name!r}, after {earlier!r}.")
        if row.is_in(split):
            names_in_split[photo] = name
    _check_spelling(file, set(all_names.values()))

    # `hot dog` beside `dog` might have been meant as two labels.
    doubtful = [cell for cell in cells if " " in cell and cells.intersection(cell.split())]
    if doubtful:
        say(f"In {file.name}, each of these is one class: {some(doubtful)}.")
    return names_in_split


def _only_class(row: TableRow, cells: set[str], known: Collection[str]) -> str:
    names = list(row.flagged)
    for cell in row.cells:
        names += [cell] if cell in known else obvious_labels(cell, cells)
    if not names:
        raise UserError(f"{row.where} has no label. Fill it in, or delete the row.")
    if len(set(names)) > 1:
        if row.flagged:
            other_cure = "head the one column of labels `label`"
        else:
            other_cure = "give each photo one class without such marks"
        raise UserError(
            f"{row.where} has several labels: {', '.join(names)}. "
            f"Add --multi-label, or {other_cure}."
        )
    return class_name(names[0], row.where)


def read_multi_label_table(
    file: Path, split: str | None = None, known: Collection[str] = (), say: Say = warn
) -> dict[Path, set[str]]:
    """Returns each photo's classes, from all of its rows. An empty cell means none."""
    rows = labelled_rows(file, multi_label=True, known=known, say=say)
    cells = {cell for row in rows for cell in row.cells}
    if cells and all(FLAG_VECTOR.fullmatch(cell) for cell in cells):
        raise UserError(
            f"{file} has a row of 0 and 1 in each cell. Give each class a column, under its name."
        )
    splitter = CellSplitter(cells, known)
    first_spelling: dict[str, Path] = {}  # of each photo's real path
    labels_by_cell: dict[str, tuple[str, ...]] = {}
    names_of: dict[Path, set[str]] = {}
    for row in rows:
        if not row.is_in(split):
            continue
        photo = first_spelling.setdefault(os.path.realpath(row.photo), row.photo)
        names = names_of.setdefault(photo, set())
        names.update(row.flagged)
        for cell in row.cells:
            labels_by_cell[cell] = splitter.labels_in(cell, row.where)
            names.update(class_name(label, row.where) for label in labels_by_cell[cell])
    _check_spelling(file, set().union(*names_of.values()))

    examples = _describe_splitting(labels_by_cell)
    if examples:
        say(f"In {file.name}, {examples}.")
    return names_of


def _describe_splitting(labels_by_cell: dict[str, tuple[str, ...]]) -> str:
    """Gives an example of a cell that was split, and one of a name that might have been."""
    split_cells = [
        f"{cell!r} is {len(labels)} labels"
        for cell, labels in labels_by_cell.items()
        if len(labels) > 1
    ]
    names = sorted(set().union(*labels_by_cell.values()))
    whole_names = [f"{name!r} is one label" for name in names if " " in name or "," in name]
    return ", and ".join(split_cells[:1] + whole_names[:1])


def _check_spelling(file: Path, classes: set[str]) -> None:
    lookalikes = describe_lookalikes(classes)
    if lookalikes:
        raise UserError(f"{file} has {lookalikes}. Spell a class one way.")


def labelled_rows(
    file: Path, multi_label: bool = False, known: Collection[str] = (), say: Say = warn
) -> list[TableRow]:
    """Returns the rows with what they hold in the columns of labels."""
    table = _read_table(file)
    photos_recur = len({row.photo for row in table.rows}) < len(table.rows)
    columns = choose_label_columns(file, table.columns, multi_label, known, photos_recur)
    decision = columns.describe(file)
    if decision:
        say(decision)

    rows = []
    for index, row in enumerate(table.rows):
        if columns.are_flags:
            headings = [column.heading for column in columns.read if column.is_set(index)]
            flagged = tuple(class_name(heading, row.where) for heading in headings)
            rows.append(row._replace(flagged=flagged))
        else:
            cells = tuple(column.cells[index] for column in columns.read if column.cells[index])
            rows.append(row._replace(cells=cells))

    labelled = [row for row in rows if row.flagged != (ROBOFLOW_UNLABELLED,)]
    unlabelled = len(rows) - len(labelled)
    if unlabelled:
        say(f"Left out the {unlabelled:,} photos that {file} marks as {ROBOFLOW_UNLABELLED}.")
    return labelled


def table_splits(file: Path) -> set[str]:
    """Returns the splits that a table's rows are in."""
    return {row.split for row in _read_table(file).rows if row.split}


def lists_labels(file: Path) -> bool:
    """Tells whether a text file has labels beside its paths, unlike a list of a split's photos."""
    is_image = partial(_names_image, file.parent)
    rows = read_rows(file, is_image).values()
    return any(len(row) > 1 and any(map(is_image, row)) for row in rows)


def _read_table(file: Path) -> _Table:
    is_image = cache(partial(_names_image, file.parent))
    body = _find_body(file, is_image)
    split_column = _split_column(body)
    first_row = next(iter(body.rows.values()))
    root = listed_root(file, _cell(first_row, body.path_column))

    rows = []
    for line, cells in body.rows.items():
        where = f"Line {line} of {file}"
        path = _cell(cells, body.path_column)
        has_surplus_cells = any(cells[len(body.heading) :])
        if not is_image(path) or has_surplus_cells:
            raise UserError(f"{where} is not an image's path and its label: {cells}.")
        other_cells = cells[: body.path_column] + cells[body.path_column + 1 :]
        if any(_swallows_later_rows(cell) for cell in other_cells):
            raise UserError(f"The row of {path} in {file} opens a quotation mark. Close it.")
        split = None
        if split_column is not None:
            split = _split_in_cell(_cell(cells, split_column), body.heading[split_column], where)
        rows.append(TableRow(where, path_in(root, path), split))

    columns = [
        Column(heading, _cells_in_column(body.rows, index), number=index + 1)
        for index, heading in enumerate(body.heading)
        if index not in (body.path_column, split_column)
    ]
    return _Table(rows, columns)


def _find_body(file: Path, is_image: Callable[[str], bool]) -> _Body:
    """Tells the rows of data from the heading, and from any titles above it."""
    rows = read_rows(file, is_image)
    first_line = next((line for line, row in rows.items() if any(map(is_image, row))), None)
    if first_line is None:
        raise UserError(f"{file} names no image file. Give a path and a label on each line.")
    path_column = next(index for index, cell in enumerate(rows[first_line]) if is_image(cell))

    # Above the first row with an image lie titles, the heading, and data with a faulty path.
    above = {line: row for line, row in rows.items() if line < first_line}
    below = [row for line, row in rows.items() if line >= first_line]
    data_cells = set().union(*below) - {""}
    faulty = {line for line, row in above.items() if _is_like_data(row, path_column, data_cells)}
    titles = {line: row for line, row in above.items() if line not in faulty}

    heading_line = _recognised_heading(above, titles)
    if heading_line is not None:
        faulty = set()  # whatever lies above a sure heading is a title
    else:
        heading_line = max(titles, default=0)
        if _count_filled(titles.get(heading_line, [])) > 1:
            warn(f"Line {heading_line} of {file} is taken for a heading: {titles[heading_line]}.")

    heading = rows.get(heading_line, [])
    data = {
        line: row
        for line, row in rows.items()
        if (line > heading_line or line in faulty) and row != heading
    }
    if len(heading) < 2:
        first_row = next(iter(data.values()))
        heading = [""] * len(first_row)
    return _Body(heading, data, path_column)


def _is_like_data(row: list[str], path_column: int, data_cells: set[str]) -> bool:
    if _count_filled(row) < 2:
        return False
    has_path = LOOKS_LIKE_PATH.search(_cell(row, path_column)) is not None
    return has_path or not data_cells.isdisjoint(row)


def _recognised_heading(above: Rows, titles: Rows) -> int | None:
    """Returns the last line that heads a column of labels, or else one of paths."""
    for line in reversed(above):
        if any(plain_heading(cell) in LABEL_HEADINGS for cell in above[line]):
            return line
    for line in reversed(titles):
        if any(PATH_HEADING.search(cell) for cell in titles[line]):
            return line
    return None


def _split_column(body: _Body) -> int | None:
    for index, heading in enumerate(map(plain_heading, body.heading)):
        if heading in ("split", "is valid"):
            return index
        may_mean_split = heading in ("set", "subset")
        if may_mean_split and any(map(split_name, _cells_in_column(body.rows, index))):
            return index
    return None


def _split_in_cell(cell: str, heading: str, where: str) -> str:
    heading = plain_heading(heading)
    if heading == "is valid" and cell.lower() in FLAG_VALUES:
        return "val" if FLAG_VALUES[cell.lower()] else "train"
    split = split_name(cell)
    if not split:
        raise UserError(f"{where} has {cell!r} under `{heading}`, which takes train, val or test.")
    return split


def _cell(row: list[str], column: int) -> str:
    """Returns a cell, which is empty beyond the end of a short row."""
    return row[column] if column < len(row) else ""


def _cells_in_column(rows: Rows, column: int) -> list[str]:
    return [_cell(row, column) for row in rows.values()]


def _count_filled(row: list[str]) -> int:
    return sum(cell != "" for cell in row)


def _names_image(folder: Path, cell: str) -> bool:
    """Tells an image by its suffix, or by its content, since a DICOM file needs no suffix."""
    return _has_image_suffix(cell) or is_image_file(path_in(folder, cell))


def _has_image_suffix(cell: str) -> bool:
    _, dot, suffix = cell.rpartition(".")
    return dot + suffix.lower() in SUFFIXES


def _swallows_later_rows(cell: str) -> bool:
    """Tells whether a cell runs on into other photos' rows, as after an unclosed quotation mark."""
    _, _, later_lines = cell.partition("\n")
    return any(_has_image_suffix(part) for part in re.split(f"[{DELIMITERS}\n]", later_lines))
