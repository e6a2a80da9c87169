"""The splits of a data set as it is downloaded."""

from collections.abc import Iterable
from pathlib import Path

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.class_table import read_table
from cmtmae_mm.labels.cvat import CVAT_FILE, cvat_splits
from cmtmae_mm.labels.mask_pairs import VOC_LISTS
from cmtmae_mm.labels.samples import Split, split_name
from cmtmae_mm.labels.table_columns import FOLDER_TABLE
from cmtmae_mm.labels.yolo import YAML_SUFFIXES, yaml_splits
from cmtmae_mm.runtime.files import is_hidden
from cmtmae_mm.runtime.locks import WORK_FOLDER_MARK

Splits = dict[str, Split]  # under `train`, `val` and `test`


def splits_of(source: Path, is_dense: bool) -> Splits:
    """Empty for labels that are not split."""
    if not source.exists():
        raise UserError(f"There is no folder or file {source}.")
    if source.is_file():
        return {name: Split(source, name) for name in _splits_in_file(source, is_dense)}
    if (source / FOLDER_TABLE).is_file():
        return {}
    folders = _split_folders(source, is_dense)
    if not is_dense:
        return folders
    described = [file for file in sorted(source.glob("data*.y*ml")) if file.suffix in YAML_SUFFIXES]
    described = [file for file in described if "train" in yaml_splits(file, must_exist=False)]
    files = [*described, *source.glob(CVAT_FILE)]
    lists = _by_name(source.glob("ImageSets/Main/*.txt"))
    if len(lists) < 2 and not (source / "Annotations").is_dir():
        lists = _by_name(source.glob(f"{VOC_LISTS}/*.txt"))
    return (
        (splits_of(files[0], is_dense) if len(files) == 1 else {})
        or _by_name(source.glob("annotations/instances_*.json"))
        or folders
        or _split_folders(source / "images", is_dense)
        or (lists if len(lists) > 1 else {})
    )


def _splits_in_file(file: Path, is_dense: bool) -> set[str]:
    if not is_dense:
        rows, _ = read_table(file)
        return {row.split for row in rows if row.split}
    if file.suffix.lower() in YAML_SUFFIXES:
        return set(yaml_splits(file))
    return cvat_splits(file) if file.suffix.lower() == ".xml" else set()


def _split_folders(root: Path, is_dense: bool) -> Splits:
    """Without a `val`, a folder `train` among others may be a class."""
    folders = [path for path in root.glob("*/") if path.is_dir() and not is_hidden(path.name)]
    folders = [path for path in folders if not (path / WORK_FOLDER_MARK).exists()]
    splits = _by_name(folders)
    return (
        splits
        if "val" in splits or (is_dense and len(splits) > 1) or len(splits) == len(folders)
        else {}
    )


def _by_name(paths: Iterable[Path]) -> Splits:
    """Empty unless one is for training, and each split has one."""
    named = [(split_name(path.stem.removeprefix("instances_")), path) for path in paths]
    splits = {name: Split(path) for name, path in named if name}
    if len(splits) < sum(bool(name) for name, _ in named):
        return {}
    for _, path in named:
        if path.stem == "trainval":  # VOC's
            splits.setdefault("train", Split(path))
    return splits if "train" in splits else {}
