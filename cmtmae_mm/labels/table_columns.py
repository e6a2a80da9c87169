"""Decides which columns of a table hold the labels."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.names import first_few
from cmtmae_mm.labels.table_cells import parts_of

ROBOFLOW_TABLE = "_classes.csv"  # in each split's folder
FLAG_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
LABEL_HEADINGS = ("label", "labels", "class", "class name", "category", "target")
SERIES_HEADINGS = (*LABEL_HEADINGS, "tag", "tags")  # these may be numbered, as in `tag 1`
LABEL_WORD = re.compile(r"\b(label|class|categor|tag)", re.IGNORECASE)
REVIEW_HEADING = re.compile(r"(is )?(checked|verified|reviewed|approved|confirmed|done)")
REMARK_HEADING = re.compile(
    r"\b(id|notes?|comments?|remarks?|description|source|date|time|author|annotator|user|url)\b"
)


class Column(NamedTuple):
    heading: str  # as it is written, or empty
    cells: list[str]
    number: int  # from 1

    @property
    def name(self) -> str:
        """The heading in its plain spelling."""
        return plain_heading(self.heading)

    @property
    def series(self) -> str:
        """The name without a number at its end: `label` for `Label 2`."""
        return re.sub(r"[ .#-]*\d+$", "", self.name)

    @property
    def title(self) -> str:
        """What a message calls the column."""
        return f"`{self.heading}`" if self.heading else f"number {self.number}"

    @property
    def values(self) -> set[str]:
        """All that the cells hold or list."""
        return {part for cell in set(self.cells) for part in parts_of(cell, "[;|,]")}

    @property
    def holds_flags(self) -> bool:
        return all(cell.lower() in FLAG_VALUES for cell in self.cells if cell)

    @property
    def holds_remarks(self) -> bool:
        """Whether the column has numbers, dates, flags or notes, which are no further labels."""
        holds_numbers = all(re.fullmatch(r"[-+\d.:/ ]+", value) for value in self.values)
        return holds_numbers or self.holds_flags or bool(REMARK_HEADING.search(self.name))

    def is_set(self, row: int) -> bool:
        return FLAG_VALUES.get(self.cells[row].lower(), False)

    def continues(self, first: "Column") -> bool:
        """Tells whether this column has further labels, as `label2` has beside `label`."""
        if self is first or not self.heading:
            return False
        return self.series.removesuffix("s") == first.series.removesuffix("s")


class LabelColumns(NamedTuple):
    read: list[Column]
    unread: list[Column]
    are_flags: bool  # each one that is read is a class, with a 0 or 1 for each photo

    def describe(self, file: Path) -> str | None:
        """Says what was decided, unless the table left no choice."""
        if len(self.read) == 1 and not self.unread:
            return None
        if self.are_flags:
            return f"In {file.name}, each of these columns is a class: {_titles(self.read)}."
        unread = f", and not {_titles(self.unread)}" if self.unread else ""
        return f"In {file.name}, the labels are under {_titles(self.read)}{unread}."


def plain_heading(heading: str) -> str:
    return heading.lower().replace("_", " ")


def choose_label_columns(
    file: Path, columns: list[Column], multi_label: bool, known: Collection[str], photos_recur: bool
) -> LabelColumns:
    """Chooses the columns of labels, and refuses a table that leaves the choice open.

    Args:
        columns: All but those of the paths and the splits.
        known: The classes of a model or a training set.
        photos_recur: Some photo has several rows.
    """
    filled = [column for column in columns if any(column.cells)]
    if _has_column_per_class(file, filled, known):
        return LabelColumns(read=filled, unread=[], are_flags=True)
    first = _first_label_column(file, columns, filled)
    read = [first] + [column for column in filled if column.continues(first)]
    unread = [column for column in filled if column not in read]
    if multi_label:
        _check_no_labels_unread(file, read, unread, photos_recur)
    return LabelColumns(read, unread, are_flags=False)


def _has_column_per_class(file: Path, columns: list[Column], known: Collection[str]) -> bool:
    if len(columns) < 2 or not all(column.holds_flags and column.heading for column in columns):
        return False
    if file.name == ROBOFLOW_TABLE or all(column.heading in known for column in columns):
        return True
    for candidate in columns:
        # `target` may name a class, as it does beside `bullet`.
        if candidate.name in LABEL_HEADINGS and candidate.name != "target":
            return any(column.continues(candidate) for column in columns)

    rows = range(len(columns[0].cells))
    flag_counts = (sum(column.is_set(row) for column in columns) for row in rows)
    if all(count == 1 for count in flag_counts):
        return True
    for column in columns:
        if column.name == "target" or REVIEW_HEADING.fullmatch(column.name):
            raise UserError(
                f"Which column of {file} has the labels? {column.title} may be no class.\n"
                f"Head that one `label`. If each column is a class, rename {column.title}."
            )
    return True


def _first_label_column(file: Path, columns: list[Column], filled: list[Column]) -> Column:
    """Returns the column with the surest heading, unless it has a rival outside its series."""
    headed_label = [column for column in columns if column.name == "label"]
    headed_alike = [column for column in columns if column.name in LABEL_HEADINGS]
    in_a_series = [column for column in filled if column.series in SERIES_HEADINGS]
    for candidates in (headed_label, headed_alike, in_a_series):
        if candidates and all(column.continues(candidates[0]) for column in candidates[1:]):
            return candidates[0]
    if len(filled) == 1:
        return filled[0]
    choices = f" It has {_titles(filled)}." if filled else ""
    raise UserError(
        f"Which column of {file} has the labels?{choices}\nHead it `label`, and any further ones "
        "`label2` and so on. Or give only the paths and a column of 0 and 1 for each class."
    )


def _check_no_labels_unread(
    file: Path, read: list[Column], unread: list[Column], photos_recur: bool
) -> None:
    """Refuses an unread column that may hold more of a photo's labels."""
    first = read[0]
    labels = {value for column in read for value in column.values}
    label_words = {word for label in labels for word in label.split()}
    has_lists_in_cells = any(re.search(r"[;|, ]", cell) for cell in first.cells)
    gives_several_already = photos_recur or len(read) > 1 or has_lists_in_cells

    for column in unread:
        if column.holds_remarks:
            continue
        has_label_heading = LABEL_WORD.search(column.name) and not _restates(column, first)
        shares_values = not column.values.isdisjoint(labels | label_words)
        filled_cells = [cell for cell in column.cells if cell]
        values_recur = len(column.values) < len(filled_cells)
        if has_label_heading or shares_values or (values_recur and not gives_several_already):
            raise UserError(
                f"The column {column.title} of {file} may hold further labels. If it does, head "
                f"it `{first.series}{len(read) + 1}`, and otherwise `note`."
            )


def _restates(column: Column, labels: Column) -> bool:
    """Tells whether every cell follows from the row's label, as a class's full name does."""
    pairs = set(zip(labels.cells, column.cells, strict=True))
    return all(column.cells) and len(pairs) == len(set(labels.cells))


def _titles(columns: list[Column]) -> str:
    return first_few([column.title for column in columns])
