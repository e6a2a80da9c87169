"""Whether a table's cell holds one label or several. All the cells together decide it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from cmtmae_mm.errors import UserError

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
