"""Lists the photos that labels are for, without being told their task."""

from pathlib import Path

from cmtmae_mm.data.text_files import TEXT_SUFFIXES
from cmtmae_mm.labels.class_folders import class_of, has_class_folders
from cmtmae_mm.labels.class_table import labelled_rows, lists_labels, table_or_folder
from cmtmae_mm.labels.formats import read_annotations
from cmtmae_mm.labels.mask_pairs import find_pairs, has_mask_files
from cmtmae_mm.labels.names import split_name
from cmtmae_mm.labels.painting import holds_shapes
from cmtmae_mm.labels.samples import Split, find_photos
from cmtmae_mm.labels.voc import voc_files

TABLE_SUFFIXES = (".csv", ".tsv")


def labelled_photos(split: Split) -> dict[Path, str | None]:
    """Returns each photo with its classes as a table's cell, or with None if it has no classes."""
    if has_mask_files(split.path):
        return {pair.photo: None for pair in find_pairs(split.path)}
    source = table_or_folder(split.path)
    if _is_table(source):
        return _photos_in_table(source, split.name)
    if holds_shapes(source) or voc_files(source):
        annotations = read_annotations(source, split=split.name)
        return {photo.path: None for photo in annotations.photos}
    return _photos_in_folder(source)


def _is_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return True
    return suffix in TEXT_SUFFIXES and path.is_file() and lists_labels(path)


def _photos_in_table(file: Path, split: str | None) -> dict[Path, str | None]:
    labels: dict[Path, list[str]] = {}
    for row in labelled_rows(file):
        if row.is_in(split):
            labels.setdefault(row.photo, []).extend(row.cells + row.flagged)
    return {photo: ";".join(dict.fromkeys(names)) for photo, names in labels.items()}


def _photos_in_folder(folder: Path) -> dict[Path, str | None]:
    files = find_photos(folder)
    if split_name(folder.name):  # a split may have only one of the classes
        has_classes = all(class_of(name) for name in files)
    else:
        has_classes = has_class_folders(files)
    return {files.root / name: class_of(name) if has_classes else None for name in files}
