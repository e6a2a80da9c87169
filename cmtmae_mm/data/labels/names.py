"""The names of classes and splits, as people type them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from cmtmae_mm.errors import UserError

# What a spreadsheet shows where a formula or a look-up failed.
FAILED_CELL = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")
SPLITS = {"train": "train(ing)?", "val": "val(id|idation)?|dev", "test": "test(ing)?"}
MOST_NAMED = 12


def split_name(written: str) -> str | None:
    """`train`, `val` or `test`, for names such as Validation and train2017."""
    plain = written.lower().rstrip("0123456789")
    return next((name for name, spelt in SPLITS.items() if re.fullmatch(spelt, plain)), None)


def class_name(written: object, where: object) -> str:
    """The same for names that differ only in their spaces, or in how accents are stored."""
    name = "" if written is None else " ".join(unicodedata.normalize("NFC", str(written)).split())
    if not name or FAILED_CELL.fullmatch(name) or re.search(r"[\x00-\x1f]", name):
        raise UserError(f"{where} has {written!r} where the name of a class belongs.")
    return name


def lookalikes(classes: Iterable[str]) -> str | None:
    """Names two classes that are probably one."""
    seen: dict[str, str] = {}
    for name in sorted(classes):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        plain = re.sub(r"^(\d+)[.,]0+$", r"\1", plain)
        if seen.setdefault(plain, name) != name:
            return f"both {seen[plain]!r} and {name!r}"
    return None


def first_few(names: Sequence[str]) -> str:
    """The start of a list for a message, in its own order."""
    return ", ".join(names[:MOST_NAMED]) + ", ..." * (len(names) > MOST_NAMED)


def in_class_order(names: Iterable[str]) -> list[str]:
    """Numbers are sorted as numbers, so that 10 follows 9, and other names as text."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if all(map(str.isdecimal, ordered)) else ordered
