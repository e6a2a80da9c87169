"""Makes samples with classes, from folders or a table."""

from pathlib import Path

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.class_folders import class_of
from cmtmae_mm.labels.class_table import read_class_table, read_multi_label_table, table_or_folder
from cmtmae_mm.labels.mask_pairs import masks_in_class_folders
from cmtmae_mm.labels.names import (
    check_known,
    class_name,
    describe_lookalikes,
    in_class_order,
    split_name,
)
from cmtmae_mm.labels.samples import (
    Labels,
    LeftOut,
    Sample,
    Say,
    find_photos,
    is_left_out,
    photo_sample,
    read_each,
)
from cmtmae_mm.runtime.console import warn


def read_classes(
    source: Path,
    classes: list[str] | None = None,
    left_out: LeftOut = None,
    split: str | None = None,
    say: Say = warn,
) -> Labels:
    """Returns a sample for each photo, whose `gt_label` is its class number.

    `classes` are the training set's, when `source` is the validation set.
    """
    source = table_or_folder(source)
    if source.is_file():
        name_of = read_class_table(source, split, classes or (), say)
    else:
        name_of = _read_class_folders(source, say)
    photos = sorted(photo for photo in name_of if not is_left_out(photo, left_out))
    classes = _checked_classes(source, {name_of[photo] for photo in photos}, classes)
    number_of = {name: number for number, name in enumerate(classes)}

    def make_sample(photo: Path) -> Sample:
        return photo_sample(photo) | {"gt_label": number_of[name_of[photo]]}

    return Labels(classes, read_each(photos, make_sample))


def read_multi_labels(
    source: Path,
    classes: list[str] | None = None,
    left_out: LeftOut = None,
    split: str | None = None,
    say: Say = warn,
) -> Labels:
    """Returns samples as `read_classes` does, with a list of class numbers as each `gt_label`."""
    source = table_or_folder(source)
    if not source.is_file():
        raise UserError(f"Several labels for a photo need a CSV, and {source} is a folder.")
    names_of = read_multi_label_table(source, split, classes or (), say)
    photos = sorted(photo for photo in names_of if not is_left_out(photo, left_out))
    used = {name for photo in photos for name in names_of[photo]}
    classes = _checked_classes(source, used, classes)
    number_of = {name: number for number, name in enumerate(classes)}

    def make_sample(photo: Path) -> Sample:
        labels = sorted(number_of[name] for name in names_of[photo])
        return photo_sample(photo) | {"gt_label": labels}

    return Labels(classes, read_each(photos, make_sample))


def _checked_classes(source: Path, used: set[str], train_classes: list[str] | None) -> list[str]:
    """Returns the training set's classes if there are any, and else the `used` ones in order."""
    if not used:
        raise UserError(f"{source} has no photo with a class. Check it, and any --exclude.")
    if not train_classes:
        if len(used) < 2:
            raise UserError(f"{source} has too few classes: {some(used)}. Training needs two.")
        return in_class_order(used)
    check_known(used, train_classes, source)
    return train_classes


def _read_class_folders(root: Path, say: Say) -> dict[Path, str]:
    """Returns each photo's class. Masks that lie among the photos are left out."""
    files = find_photos(root)
    if all(split_name(class_of(name) or "") for name in files):
        raise UserError(
            f"{root} holds splits, not classes. Give the folder that holds the class folders."
        )
    masks = masks_in_class_folders(files)
    if masks:
        say(f"Left out {len(masks):,} masks that lie among the photos: {some(masks)}.")

    name_of = {}
    for name in files:
        if name in masks:
            continue
        folder = class_of(name)
        if folder is None:
            raise UserError(
                f"{files.root / name} is in no class folder. Put each image under "
                f"{files.root}/CLASS/, or give a CSV of path and label."
            )
        name_of[files.root / name] = class_name(folder, root)

    lookalikes = describe_lookalikes(set(name_of.values()))
    if lookalikes:
        warn(f"{root} has {lookalikes}, which are taken as two classes.")
    return name_of
