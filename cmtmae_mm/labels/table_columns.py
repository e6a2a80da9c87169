"""Which columns of a table hold the labels, and whether a cell holds one or several."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.samples import first_few

MARKS = "[;|]"  # these never lie within a name
WORD_BREAKS = r"[\s/+&]+"  # these often do
NEGATIONS = ("no", "not", "non", "without")


class LabelSplitter:
    """Parts the cells of a table that may give a photo several labels.

    A comma or a space may part two labels or lie within a name. The evidence is which names stand
    alone in other cells, or are among the `known` classes of a model or a training set.
    """

    def __init__(self, cells: Collection[str], known: Collection[str] = ()) -> None:
        self.known = set(known)
        self.has_marks = any(re.search(MARKS, cell) for cell in cells)
        self.has_commas = any("," in cell for cell in cells)
        self.separator = MARKS if self.has_marks else ","
        self.names = set(known)  # all that may be a label, before any doubt is settled
        self.delimited: set[str] = set()  # those that stand beside a separator
        for cell in cells:
            pieces = parts_of(cell, self.separator)
            self.names.update(pieces)
            if re.search(self.separator, cell):
                self.delimited.update(pieces)
        phrases = [_words(name) for name in self.names if not self._is_negation(name)]
        self.free_words = _free_words(phrases)
        # A word that ends one cell and lies within another may be a label in a list.
        self.last_words = {phrase[-1] for phrase in phrases if phrase}
        words = {word for phrase in phrases for word in phrase}
        self.spaces_part = any(len(p) > 1 and self.names.intersection(p) for p in phrases)
        # Numbers have no spaces, and nor have names that use underscores for theirs.
        has_underscores = self.spaces_part and any("_" in word for word in words)
        self.names_lack_spaces = has_underscores or all(map(str.isdecimal, words))

    def labels_in(self, cell: str, where: str) -> tuple[str, ...]:
        if cell in self.known:
            return (cell,)
        pieces = parts_of(cell, self.separator)
        listed = [name for piece in pieces for name in self._by_commas(piece, where)]
        return tuple(label for name in listed for label in self._by_spaces(name, where))

    def _by_commas(self, piece: str, where: str) -> tuple[str, ...]:
        """Only a table that also uses `;` or `|` still has commas in its pieces."""
        parts = parts_of(piece, ",")
        if len(parts) < 2 or piece in self.known:
            return (piece,)
        if self.names.issuperset(parts):
            return parts
        reads_as_a_name = ", " in piece
        if reads_as_a_name and (piece in self.delimited or self.names.isdisjoint(parts)):
            return (piece,)
        raise UserError(
            f"{where} has {piece!r}, which may be one label or several. Put `;` between labels, "
            "or take the comma out of the name."
        )

    def _by_spaces(self, name: str, where: str) -> tuple[str, ...]:
        words = _words(name)
        if len(words) < 2 or name in self.known or self._is_negation(name):
            return (name,)
        if self.has_marks or self.has_commas:
            if name in self.delimited or not self.names.issuperset(words):
                return (name,)
        elif self.names_lack_spaces:
            return parts_of(name, r"\s")
        elif self.spaces_part:
            are_labels = all(word in self.names or word in self.free_words for word in words)
            if are_labels and words == parts_of(name, r"\s"):
                return words
        elif not self.free_words.issuperset(words) and self.last_words.isdisjoint(words[1:-1]):
            return (name,)
        mark = "," if self.has_commas and not self.has_marks else ";"
        raise UserError(
            f"{where} has {name!r}, which may be one label or several. Put `{mark}` between "
            f"labels, or write {name + mark!r} for one."
        )

    def _is_negation(self, name: str) -> bool:
        """`no defect` is one class, unless `no` is a class too."""
        first, _, rest = name.partition(" ")
        return bool(rest) and first.lower() in NEGATIONS and first not in self.names


def several_in(cell: str, cells: set[str]) -> tuple[str, ...]:
    """The labels of a cell that plainly lists several, in a table that should give one each."""
    by_marks, by_commas, by_spaces = (parts_of(cell, mark) for mark in (MARKS, ",", " "))
    if len(by_marks) > 1:
        return by_marks
    if len(by_commas) > 1 and (is_bracketed(cell) or cells.intersection(by_commas)):
        return by_commas
    if len(by_spaces) > 1 and (cells.issuperset(by_spaces) or all(map(str.isdecimal, by_spaces))):
        return by_spaces
    return ()


def parts_of(cell: str, separator: str) -> tuple[str, ...]:
    """The brackets of a list and the quotes around a name are dropped, but not those of `x[1]`."""
    inner = cell[1:-1] if is_bracketed(cell) else cell
    parts = (text.strip() for text in re.split(separator, inner))
    unquoted = (re.sub(r"""^(['"])([^'"]*)\1$""", r"\2", part) for part in parts)
    return tuple(filter(None, unquoted))


def is_bracketed(cell: str) -> bool:
    """Whether it is a list as Python or JSON writes one. Its names may have brackets too."""
    return re.fullmatch(r"\[([^\[\]]|\[[^\[\]]*\])*\]", cell) is not None


def _words(name: str) -> tuple[str, ...]:
    return parts_of(name, WORD_BREAKS)


def _free_words(phrases: Iterable[tuple[str, ...]]) -> set[str]:
    """The words that combine with others as labels do, and not as a name's words do."""
    places: dict[str, list[tuple[str | None, str | None]]] = defaultdict(list)
    in_long_phrases: set[str] = set()
    for phrase in set(phrases):
        padded = (None, *phrase, None)
        for index, word in enumerate(phrase):
            places[word].append((padded[index], padded[index + 2]))
        if len(phrase) > 2:
            in_long_phrases.update(phrase)
    free = set()
    for word, neighbours in places.items():
        before, after = map(set, zip(*neighbours, strict=True))
        has_fixed_partner = any(len(side) == 1 and None not in side for side in (before, after))
        changes_place = len(before) > 1 and len(after) > 1
        if not has_fixed_partner and (changes_place or word in in_long_phrases):
            free.add(word)
    return free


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
