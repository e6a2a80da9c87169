"""The names of classes and splits, as people write them."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from cmtmae_mm.errors import UserError, some

SPLIT_SPELLINGS = {"train": "train(ing)?", "val": "val(id|idation)?|dev", "test": "test(ing)?"}
# What a spreadsheet shows where a formula or a look-up failed.
FAILED_CELL = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
MOST_NAMES_SHOWN = 12


def split_name(written: str) -> str | None:
    """Returns `train`, `val` or `test` for names such as Validation and train2017, else None."""
    word = written.lower().rstrip("0123456789")
    for name, spellings in SPLIT_SPELLINGS.items():
        if re.fullmatch(spellings, word):
            return name
    return None


def class_name(written: object, where: object) -> str:
    """Returns one spelling for names that differ only in their spaces or how accents are stored."""
    text = "" if written is None else str(written)
    name = " ".join(unicodedata.normalize("NFC", text).split())
    if not name or FAILED_CELL.fullmatch(name) or CONTROL_CHARACTER.search(name):
        raise UserError(f"{where} has {written!r} where the name of a class belongs.")
    return name


def check_known(names: Iterable[str], train_classes: Collection[str], source: object) -> None:
    """Refuses classes in `source` that the model cannot give."""
    unknown = set(names).difference(train_classes)
    if unknown:
        raise UserError(
            f"{source} has the class {some(unknown)}, which the training labels lack. "
            f"Their classes are {some(train_classes, 8)}."
        )


def describe_lookalikes(classes: Iterable[str]) -> str | None:
    """Names two classes that are probably one, such as `cat` and `Cat`, or `1` and `1.0`."""
    first_spelling: dict[str, str] = {}
    for name in sorted(classes):
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        folded = re.sub(r"^(\d+)[.,]0+$", r"\1", folded)
        earlier = first_spelling.setdefault(folded, name)
        if earlier != name:
            return f"both {earlier!r} and {name!r}"
    return None


def in_class_order(names: Iterable[str]) -> list[str]:
    """Sorts names as numbers if they all are, so that 10 follows 9, and otherwise as text."""
    ordered = sorted(names)
    if all(name.isdecimal() for name in ordered):
        ordered.sort(key=int)
    return ordered


def first_few(names: Sequence[str]) -> str:
    """Returns the start of a list for a message, in the list's own order."""
    shown = ", ".join(names[:MOST_NAMES_SHOWN])
    return f"{shown}, ..." if len(names) > MOST_NAMES_SHOWN else shown
