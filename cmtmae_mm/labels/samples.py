"""What all label readers share."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cmtmae_mm.data.decode import DamagedImage, measure
from cmtmae_mm.data.digests import digest_of
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import Progress, warn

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


T = TypeVar("T")
R = TypeVar("R")
Sample = dict[str, Any]  # as OpenMMLab's data sets give it to a pipeline
LeftOut = Callable[[Path], bool] | None
Say = Callable[[str], None]  # tells the user what a reader decided
IGNORED = 255  # in a mask
MOST_COMPLAINTS, MOST_DAMAGED = 20, 0.1
UNSEEN = (
    "broken links",
    "unreadable folders",
    "work folders",
    "folders of predictions",
)  # these may hide photos


class Labels(NamedTuple):
    classes: list[str]
    samples: list[Sample]


class LabelSets(NamedTuple):
    classes: list[str]
    sets: list[list[Sample]]  # for training, and then any for validation
    notes: list[str]
    mask_values: dict[str, Any] | None = None  # what they meant, as a model file records it


class Split(NamedTuple):
    """Where one set of labels is."""

    path: Path
    name: str | None = None  # within a file that holds several


class Known(NamedTuple):
    """What a finished model brings to the reading of other labels."""

    classes: list[str]
    mask_values: dict[str, Any] | None = None


def read_sets(
    read: Callable[..., Labels], splits: list[Split], left_out: LeftOut, known: Known | None
) -> LabelSets:
    """The first one gives the classes, unless they are `known`."""
    classes = known.classes if known else None
    notes: list[str] = []
    sets = []
    for path, name in splits:
        classes, samples = read(path, classes, left_out, name, notes.append)
        sets.append(samples)
    return LabelSets(classes or [], sets, list(dict.fromkeys(notes)))


def find_photos(folder: Path) -> ImageFiles:
    files = find_images(folder)
    if any(files.passed_over[kind] for kind in UNSEEN):
        warn(f"Found {files.summary()}.")
    return files


def photo_sample(path: Path) -> Sample:
    if not path.is_file():
        raise UserError(f"There is no photo {path}.")
    width, height, turned = measure(path)
    size = {"width": width, "height": height, "turned": turned}
    return {"img_path": os.path.abspath(path), **size, "digest": digest_of(path)}


def paths_of(samples: Iterable[Sample]) -> list[Path]:
    return [Path(sample["img_path"]) for sample in samples]


def check_size(sample: Sample, width: float, height: float, label: object) -> None:
    own = sample["width"], sample["height"]
    if (width, height) != own:
        problem = (
            f"{label} is for {width:g}x{height:g} pixels, but {sample['img_path']} has "
            f"{own[0]}x{own[1]}"
        )
        if sample["turned"] and (height, width) == own:
            raise UserError(
                f"{problem} once it is turned by its EXIF orientation: width and height are "
                "swapped.\nIf the labels lie on the stored photos, remove the photos' orientation."
            )
        raise UserError(f"{problem}. Give the photo at the size that it was labelled at.")


def read_each(items: Collection[T], read: Callable[[T], R]) -> list[R]:
    """Goes through all before it complains. A few damaged photos are named and left out."""
    results, complaints, damaged = [], [], []
    for item in Progress(items, desc="Checking labels"):
        try:
            results.append(read(item))
        except DamagedImage as error:
            damaged.append(str(error))
        except UserError as error:
            complaints.append(str(error))
    if not results or len(damaged) > max(5, MOST_DAMAGED * len(items)):
        complaints, damaged = complaints + damaged, []
    for complaint in (
        *(f"Skipped: {reason}" for reason in damaged),
        *complaints[1:MOST_COMPLAINTS],
    ):
        warn(complaint)
    if more := complaints[1:]:
        raise UserError(f"{complaints[0]}\n{len(more):,} more have a fault; the first are above.")
    if complaints:
        raise UserError(complaints[0])
    return results
