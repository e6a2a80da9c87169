"""The classes of each photo, from folders or a table."""

from pathlib import Path

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.class_folders import class_of
from cmtmae_mm.labels.class_table import read_class_table, read_multi_label_table
from cmtmae_mm.labels.mask_pairs import masks_in_class_folders
from cmtmae_mm.labels.samples import (
    Labels,
    LeftOut,
    Sample,
    Say,
    class_name,
    find_photos,
    in_class_order,
    lookalikes,
    photo_sample,
    read_each,
    split_name,
)
from cmtmae_mm.labels.table_columns import FOLDER_TABLE
from cmtmae_mm.runtime.console import warn


def read_classes(
    source: Path,
    classes: list[str] | None = None,
    left_out: LeftOut = None,
    split: str | None = None,
    say: Say = warn,
) -> Labels:
    """`classes` are the training set's, when `source` is the validation set."""
    source = source / FOLDER_TABLE if (source / FOLDER_TABLE).is_file() else source
    if source.is_file():
        table = read_class_table(source, split, classes or (), say)
    else:
        table = _from_folders(source, say)
    table = {path: name for path, name in table.items() if not (left_out and left_out(path))}
    classes = _checked(source, set(table.values()), classes)
    number_of = {name: number for number, name in enumerate(classes)}
    samples = read_each(
        sorted(table), lambda path: photo_sample(path) | {"gt_label": number_of[table[path]]}
    )
    return Labels(classes, samples)


def read_multi_labels(
    source: Path,
    classes: list[str] | None = None,
    left_out: LeftOut = None,
    split: str | None = None,
    say: Say = warn,
) -> Labels:
    """As `read_classes`, with a list of class numbers for each photo."""
    source = source / FOLDER_TABLE if (source / FOLDER_TABLE).is_file() else source
    if not source.is_file():
        raise UserError(f"Several labels for a photo need a CSV, and {source} is a folder.")
    table = read_multi_label_table(source, split, classes or (), say)
    table = {path: own for path, own in table.items() if not (left_out and left_out(path))}
    names = _checked(source, set().union(*table.values()), classes)

    def read(path: Path) -> Sample:
        return photo_sample(path) | {"gt_label": sorted(map(names.index, table[path]))}

    return Labels(names, read_each(sorted(table), read))


def _checked(source: Path, own: set[str], classes: list[str] | None) -> list[str]:
    if not own:
        raise UserError(f"{source} has no photo with a class. Check it, and any --exclude.")
    if len(own) < 2 and not classes:
        raise UserError(f"{source} has too few classes: {some(own)}. Training needs two.")
    if classes and (unknown := own - set(classes)):
        raise UserError(
            f"{source} has the class {some(unknown)}, which --train lacks. "
            f"Its classes are {some(classes, 8)}."
        )
    return classes or in_class_order(own)


def _from_folders(folder: Path, say: Say) -> dict[Path, str]:
    files, table = find_photos(folder), {}
    if all(split_name(class_of(name) or "") for name in files):
        raise UserError(
            f"{folder} holds splits, not classes. Give the folder that holds the class folders."
        )
    masks = masks_in_class_folders(files)
    if masks:
        say(f"Left out {len(masks):,} masks that lie among the photos: {some(masks)}.")
    for name in files:
        if name in masks:
            continue
        if (label := class_of(name)) is None:
            raise UserError(
                f"{files.root / name} is in no class folder. Put each image under "
                f"{files.root}/CLASS/, or give a CSV of path and label."
            )
        table[files.root / name] = class_name(label, folder)
    if alike := lookalikes(set(table.values())):
        warn(f"{folder} has {alike}, which are taken as two classes.")
    return table
