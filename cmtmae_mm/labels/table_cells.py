"""Decides whether a table's cell holds one label or several."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from cmtmae_mm.errors import UserError

SURE_SEPARATORS = "[;|]"  # these never lie within a name
WORD_BREAKS = r"[\s/+&]+"  # these often do
NEGATIONS = ("no", "not", "non", "without")
# A list as Python or JSON writes one. Its names may have brackets too.
BRACKETED_LIST = re.compile(r"\[([^\[\]]|\[[^\[\]]*\])*\]")
QUOTED = re.compile(r"""^(['"])([^'"]*)\1$""")

Phrase = tuple[str, ...]  # the words of a name


class CellSplitter:
    """Splits the cells of a table that may give a photo several labels.

    A comma or a space may separate two labels or lie within a name. The evidence is which names
    stand alone in other cells, or are among the `known` classes of a model or a training set.
    """

    def __init__(self, cells: Collection[str], known: Collection[str] = ()) -> None:
        self.known = set(known)
        self.has_sure_separators = any(re.search(SURE_SEPARATORS, cell) for cell in cells)
        self.has_commas = any("," in cell for cell in cells)
        self.separator = SURE_SEPARATORS if self.has_sure_separators else ","

        self.names = set(known)  # all that may be a label, before any doubt is settled
        self.delimited_names: set[str] = set()  # those that stand beside a separator
        for cell in cells:
            parts = parts_of(cell, self.separator)
            self.names.update(parts)
            if re.search(self.separator, cell):
                self.delimited_names.update(parts)

        phrases = [_words_of(name) for name in self.names if not self._is_negation(name)]
        self.free_words = _free_words(phrases)
        self.last_words = {phrase[-1] for phrase in phrases if phrase}
        # Spaces seem to separate labels where a word of a longer name also stands alone.
        self.spaces_separate = any(
            len(phrase) > 1 and not self.names.isdisjoint(phrase) for phrase in phrases
        )
        # Numbers have no spaces, and nor have names that use underscores for theirs.
        words = {word for phrase in phrases for word in phrase}
        uses_underscores = self.spaces_separate and any("_" in word for word in words)
        self.names_lack_spaces = uses_underscores or all(word.isdecimal() for word in words)

    def labels_in(self, cell: str, where: str) -> tuple[str, ...]:
        """Returns a cell's labels, and refuses a cell that the evidence leaves open."""
        if cell in self.known:
            return (cell,)
        names: list[str] = []
        for part in parts_of(cell, self.separator):
            names += self._split_at_commas(part, where)
        labels: list[str] = []
        for name in names:
            labels += self._split_at_spaces(name, where)
        return tuple(labels)

    def _split_at_commas(self, text: str, where: str) -> tuple[str, ...]:
        """Settles the commas that are left in a table whose separator is `;` or `|`."""
        parts = parts_of(text, ",")
        if len(parts) < 2 or text in self.known:
            return (text,)
        if self.names.issuperset(parts):
            return parts
        reads_as_a_name = ", " in text
        if reads_as_a_name and (text in self.delimited_names or self.names.isdisjoint(parts)):
            return (text,)
        raise UserError(
            f"{where} has {text!r}, which may be one label or several. Put `;` between labels, "
            "or take the comma out of the name."
        )

    def _split_at_spaces(self, text: str, where: str) -> tuple[str, ...]:
        words = _words_of(text)
        if len(words) < 2 or text in self.known or self._is_negation(text):
            return (text,)

        if self.has_sure_separators or self.has_commas:
            if text in self.delimited_names or not self.names.issuperset(words):
                return (text,)
        elif self.names_lack_spaces:
            return parts_of(text, r"\s")
        elif self.spaces_separate:
            are_labels = all(word in self.names or word in self.free_words for word in words)
            breaks_only_at_spaces = words == parts_of(text, r"\s")
            if are_labels and breaks_only_at_spaces:
                return words
        elif not self._may_be_list(words):
            return (text,)

        mark = "," if self.has_commas and not self.has_sure_separators else ";"
        raise UserError(
            f"{where} has {text!r}, which may be one label or several. Put `{mark}` between "
            f"labels, or write {text + mark!r} for one."
        )

    def _may_be_list(self, words: Phrase) -> bool:
        """Tells whether all the words combine freely, or an inner one ends another name."""
        return self.free_words.issuperset(words) or not self.last_words.isdisjoint(words[1:-1])

    def _is_negation(self, name: str) -> bool:
        """Tells whether a name is like `no defect`, which is one class unless `no` is one too."""
        first, _, rest = name.partition(" ")
        return bool(rest) and first.lower() in NEGATIONS and first not in self.names


def _words_of(name: str) -> Phrase:
    return parts_of(name, WORD_BREAKS)


def _free_words(phrases: Iterable[Phrase]) -> set[str]:
    """Returns the words that combine with others as labels do, and not as a name's words do."""
    # Each word's neighbours. None stands for the start or the end of a phrase.
    before: dict[str, set[str | None]] = defaultdict(set)
    after: dict[str, set[str | None]] = defaultdict(set)
    in_long_phrases: set[str] = set()
    for phrase in phrases:
        padded = (None, *phrase, None)
        for index, word in enumerate(phrase):
            before[word].add(padded[index])
            after[word].add(padded[index + 2])
        if len(phrase) > 2:
            in_long_phrases.update(phrase)

    free = set()
    for word in before:
        sides = (before[word], after[word])
        has_fixed_partner = any(len(side) == 1 and None not in side for side in sides)
        changes_place = all(len(side) > 1 for side in sides)
        if not has_fixed_partner and (changes_place or word in in_long_phrases):
            free.add(word)
    return free


def obvious_labels(cell: str, cells: set[str]) -> tuple[str, ...]:
    """Returns the labels of a cell that plainly lists several, and else the whole cell.

    It serves a table that should give each photo one class, of which `cells` are all the cells.
    """
    parts = parts_of(cell, SURE_SEPARATORS)
    if len(parts) > 1:
        return parts
    parts = parts_of(cell, ",")
    if len(parts) > 1 and (BRACKETED_LIST.fullmatch(cell) or cells.intersection(parts)):
        return parts
    parts = parts_of(cell, " ")
    if len(parts) > 1 and (cells.issuperset(parts) or all(part.isdecimal() for part in parts)):
        return parts
    return (cell,)


def parts_of(cell: str, separator: str) -> tuple[str, ...]:
    """Splits a cell at a pattern. A list's brackets and a name's quotes go, but `x[1]` is kept."""
    if BRACKETED_LIST.fullmatch(cell):
        cell = cell[1:-1]
    parts = [QUOTED.sub(r"\2", part.strip()) for part in re.split(separator, cell)]
    return tuple(part for part in parts if part)
