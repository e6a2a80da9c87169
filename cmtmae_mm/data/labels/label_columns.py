"""Which columns of a table hold the labels. Its headings and all its cells together decide it."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.labels.label_cells import parts_of
from cmtmae_mm.data.labels.names import first_few
from cmtmae_mm.errors import UserError

FOLDER_TABLE = "_classes.csv"  # Roboflow's
LABEL_HEADINGS = ("label", "labels", "class", "class name", "category", "target")
FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
LABEL_WORD = re.compile(r"\b(label|class|categor|tag)", re.IGNORECASE)
REVIEW_HEADING = re.compile(r"(is )?(checked|verified|reviewed|approved|confirmed|done)")
REMARK_HEADING = re.compile(
    r"\b(id|notes?|comments?|remarks?|description|source|date|time|author|annotator|user|url)\b"
)
SEPARATORS = "[;|,]"


class Column(NamedTuple):
    heading: str  # as it is written, or empty
    cells: list[str]
    number: int  # from 1

    @property
    def plain(self) -> str:
        return plain_heading(self.heading)

    @property
    def title(self) -> str:
        """Its name in a message."""
        return f"`{self.heading}`" if self.heading else f"number {self.number}"

    @property
    def values(self) -> set[str]:
        return {part for cell in set(self.cells) for part in parts_of(cell, SEPARATORS)}

    @property
    def holds_flags(self) -> bool:
        return all(cell.lower() in FLAGS for cell in self.cells if cell)

    @property
    def holds_numbers(self) -> bool:
        return all(re.fullmatch(r"[-+\d.:/ ]+", value) for value in self.values)


class LabelColumns(NamedTuple):
    read: list[Column]
    are_flags: bool  # each is a class, with a 0 or 1 for each photo
    unread: list[Column]

    def describe(self, file: Path) -> str | None:
        """What was decided, unless the table left no choice."""
        if len(self.read) == 1 and not self.unread:
            return None
        if self.are_flags:
            return f"In {file.name}, each of these columns is a class: {_titles(self.read)}."
        unread = f", and not {_titles(self.unread)}" if self.unread else ""
        return f"In {file.name}, the labels are under {_titles(self.read)}{unread}."


def plain_heading(heading: str) -> str:
    return heading.lower().replace("_", " ")


def choose_label_columns(
    file: Path, columns: list[Column], multi_label: bool, known: Collection[str], paths_recur: bool
) -> LabelColumns:
    """`columns` are all but those of the paths and splits. `known` are a model's classes.

    `paths_recur` says that some photo has several rows.
    """
    filled = [column for column in columns if any(column.cells)]
    if _are_classes(file, filled, known):
        return LabelColumns(filled, True, [])
    first = _main_column(file, columns, filled)
    read = [first, *(column for column in filled if _continues(column, first))]
    unread = [column for column in filled if column not in read]
    if multi_label:
        _refuse_further_labels(file, read, unread, paths_recur)
    return LabelColumns(read, False, unread)


def _are_classes(file: Path, filled: list[Column], known: Collection[str]) -> bool:
    """Whether the table has a column of 0 and 1 for each class."""
    if len(filled) < 2 or not all(column.holds_flags and column.heading for column in filled):
        return False
    if file.name == FOLDER_TABLE or all(column.heading in known for column in filled):
        return True
    # `target` may name a class, as it does beside `bullet`.
    named = [c for c in filled if c.plain in LABEL_HEADINGS and c.plain != "target"]
    if named:
        return any(_continues(column, named[0]) for column in filled)
    rows = zip(*(column.cells for column in filled), strict=True)
    if all(sum(FLAGS.get(cell.lower(), False) for cell in row) == 1 for row in rows):
        return True
    for column in filled:
        if column.plain == "target" or REVIEW_HEADING.fullmatch(column.plain):
            raise UserError(
                f"Which column of {file} has the labels? {column.title} may be no class.\n"
                f"Head that one `label`. If each column is a class, rename {column.title}."
            )
    return True


def _main_column(file: Path, columns: list[Column], filled: list[Column]) -> Column:
    exact = [column for column in columns if column.plain == "label"]
    named = [column for column in columns if column.plain in LABEL_HEADINGS]
    numbered = [column for column in filled if _stem(column) in (*LABEL_HEADINGS, "tag", "tags")]
    for candidates in filter(None, (exact, named, numbered)):
        if all(_continues(column, candidates[0]) for column in candidates[1:]):
            return candidates[0]
    if len(filled) == 1:
        return filled[0]
    among = f" It has {_titles(filled)}." if filled else ""
    raise UserError(
        f"Which column of {file} has the labels?{among}\nHead it `label`, and any further ones "
        "`label2` and so on. Or give only the paths and a column of 0 and 1 for each class."
    )


def _stem(column: Column) -> str:
    return re.sub(r"[ .#-]*\d+$", "", column.plain)


def _continues(column: Column, first: Column) -> bool:
    """Whether it has further labels, as `label2` has beside `label`."""
    stems = {_stem(each).removesuffix("s") for each in (column, first)}
    return column is not first and bool(column.heading) and len(stems) == 1


def _refuse_further_labels(
    file: Path, read: list[Column], unread: list[Column], paths_recur: bool
) -> None:
    """Stops at a column that may hold more of a photo's labels, and so cannot be passed over."""
    labels = set().union(*(column.values for column in read))
    words = {word for label in labels for word in label.split()}
    cells = read[0].cells
    has_parted_cells = any(re.search(r"[;|, ]", cell) for cell in cells)
    lists_several = paths_recur or len(read) > 1 or has_parted_cells
    for column in unread:
        is_remark = (
            column.holds_numbers or column.holds_flags or REMARK_HEADING.search(column.plain)
        )
        follows_label = len(set(zip(cells, column.cells, strict=True))) == len(set(cells))
        is_named_so = LABEL_WORD.search(column.plain) and not (follows_label and all(column.cells))
        repeats = len(column.values) < sum(map(bool, column.cells))
        shares_values = not column.values.isdisjoint(labels | words)
        if not is_remark and (is_named_so or shares_values or (repeats and not lists_several)):
            heading = f"{_stem(read[0])}{len(read) + 1}"
            raise UserError(
                f"The column {column.title} of {file} may hold further labels. If it does, head "
                f"it `{heading}`, and otherwise `note`."
            )


def _titles(columns: list[Column]) -> str:
    return first_few([column.title for column in columns])
