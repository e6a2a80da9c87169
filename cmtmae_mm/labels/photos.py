"""The photos that labels of any task are for."""

from pathlib import Path

from cmtmae_mm.data.text_files import TEXT_SUFFIXES
from cmtmae_mm.labels.class_folders import class_of, has_class_folders
from cmtmae_mm.labels.class_table import labelled_rows, lists_labels
from cmtmae_mm.labels.formats import read_annotations
from cmtmae_mm.labels.mask_pairs import find_pairs, has_mask_files
from cmtmae_mm.labels.painting import holds_shapes
from cmtmae_mm.labels.samples import Split, find_photos, split_name
from cmtmae_mm.labels.table_columns import FOLDER_TABLE
from cmtmae_mm.labels.voc import xml_files

TABLE_SUFFIXES = (".csv", ".tsv")


def photos_of(split: Split) -> dict[Path, str | None]:
    """Each with its classes as a table's cell, or None if its labels are shapes or masks."""
    path = split.path
    if has_mask_files(path):
        return {photo: None for photo, _ in find_pairs(path)}
    path = path / FOLDER_TABLE if (path / FOLDER_TABLE).is_file() else path
    if _is_table(path):
        cells: dict[Path, list[str]] = {}
        for row in labelled_rows(path):
            if split.name in (None, row.split):
                cells.setdefault(row.path, []).extend(row.cells + row.flagged)
        return {photo: ";".join(dict.fromkeys(own)) for photo, own in cells.items()}
    if holds_shapes(path) or xml_files(path):
        return {each.photo: None for each in read_annotations(path, None, split.name).photos}
    files = find_photos(path)
    has_classes = all(map(class_of, files)) if split_name(path.name) else has_class_folders(files)
    return {files.root / name: class_of(name) if has_classes else None for name in files}


def _is_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    may_be_list = suffix in TEXT_SUFFIXES and path.is_file()
    return suffix in TABLE_SUFFIXES or (may_be_list and lists_labels(path))
