"""Samples, and the steps that the readers of all labels share. `__init__.py` lists those readers.

A sample is a dict, as OpenMMLab's data sets give it to a pipeline. It has the keys of
`photo_sample`, and then `gt_label` for classes, `instances` for boxes or `seg_map_path` for a mask.
A work folder records a hash of its samples, so their keys, the order of those and their values
must not change.
"""

import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cmtmae_mm.data.decode import DamagedImage, digest_of, measure
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import Progress, warn

IGNORED = 255  # the class number of a mask's pixels that are neither learnt nor scored
MOST_FAULTS_SHOWN = 20
# Damaged photos are skipped up to the larger of these two limits.
MOST_DAMAGED_PHOTOS = 5
MOST_DAMAGED_SHARE = 0.1
# Of all that a search for photos passes over, these may hide some.
HIDING_PLACES = ("broken links", "unreadable folders", "work folders", "folders of predictions")

Sample = dict[str, Any]
LeftOut = Callable[[Path], bool] | None  # tells whether --exclude matches a photo
Say = Callable[[str], None]  # tells the user what a reader decided
Item = TypeVar("Item")
Result = TypeVar("Result")


class Split(NamedTuple):
    """Where one set of labels is."""

    path: Path
    name: str | None = None  # within a file that holds several splits


class Labels(NamedTuple):
    """The samples of one split, with the classes that their numbers stand for."""

    classes: list[str]
    samples: list[Sample]


class LabelSets(NamedTuple):
    """The samples of several splits, which share their classes."""

    classes: list[str]
    sets: list[list[Sample]]  # for training, and then any for validation
    notes: list[str]  # what the readers decided
    mask_values: dict[str, Any] | None = None  # what they meant, as a model file records it


class ModelClasses(NamedTuple):
    """The classes of a trained model, and what the values in its training masks meant."""

    classes: list[str]
    mask_values: dict[str, Any] | None = None


def read_sets(
    read: Callable[..., Labels], splits: list[Split], left_out: LeftOut, known: ModelClasses | None
) -> LabelSets:
    """Reads each split. The first one gives the classes, unless they are `known`."""
    classes = known.classes if known else None
    notes: list[str] = []
    sets = []
    for split in splits:
        classes, samples = read(split.path, classes, left_out, split.name, notes.append)
        sets.append(samples)
    return LabelSets(classes or [], sets, notes=list(dict.fromkeys(notes)))


def photo_sample(path: Path) -> Sample:
    """Returns a sample without labels. Its size is that of the photo as a viewer shows it."""
    if not path.is_file():
        raise UserError(f"There is no photo {path}.")
    width, height, turned = measure(path)
    return {
        "img_path": os.path.abspath(path),
        "width": width,
        "height": height,
        "turned": turned,
        "digest": digest_of(path),
    }


def paths_of(samples: Iterable[Sample]) -> list[Path]:
    return [Path(sample["img_path"]) for sample in samples]


def find_photos(folder: Path) -> ImageFiles:
    """Finds the images below a folder, and warns if some may have been missed."""
    files = find_images(folder)
    if any(files.passed_over[kind] for kind in HIDING_PLACES):
        warn(f"Found {files.summary()}.")
    return files


def is_left_out(photo: Path, left_out: LeftOut) -> bool:
    return left_out is not None and left_out(photo)


def check_size(sample: Sample, width: float, height: float, label: object) -> None:
    """Refuses a label that was made for another size than its photo's."""
    photo_size = (sample["width"], sample["height"])
    if (width, height) == photo_size:
        return
    problem = (
        f"{label} is for {width:g}x{height:g} pixels, but {sample['img_path']} has "
        f"{sample['width']}x{sample['height']}"
    )
    if sample["turned"] and (height, width) == photo_size:
        raise UserError(
            f"{problem} once it is turned by its EXIF orientation: width and height are "
            "swapped.\nIf the labels lie on the stored photos, remove the photos' orientation."
        )
    raise UserError(f"{problem}. Give the photo at the size that it was labelled at.")


def read_each(items: Collection[Item], read: Callable[[Item], Result]) -> list[Result]:
    """Reads all the items before it raises for any, so that one run shows many faults.

    A few damaged photos are no fault. They are named and left out.
    """
    results = []
    faults = []
    damaged = []
    for item in Progress(items, desc="Checking labels"):
        try:
            results.append(read(item))
        except DamagedImage as error:
            damaged.append(str(error))
        except UserError as error:
            faults.append(str(error))

    most_damaged = max(MOST_DAMAGED_PHOTOS, MOST_DAMAGED_SHARE * len(items))
    if results and len(damaged) <= most_damaged:
        for reason in damaged:
            warn(f"Skipped: {reason}")
    else:
        faults += damaged

    for fault in faults[1:MOST_FAULTS_SHOWN]:
        warn(fault)
    if len(faults) > 1:
        raise UserError(f"{faults[0]}\n{len(faults) - 1:,} more have a fault; the first are above.")
    if faults:
        raise UserError(faults[0])
    return results
