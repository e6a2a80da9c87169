"""Finds the splits of a data set, as it lies after a download."""

from collections.abc import Iterable
from pathlib import Path

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.class_table import table_splits
from cmtmae_mm.labels.cvat import CVAT_FILE, cvat_splits
from cmtmae_mm.labels.mask_pairs import VOC_MASK_LISTS
from cmtmae_mm.labels.names import split_name
from cmtmae_mm.labels.samples import Split
from cmtmae_mm.labels.table_columns import ROBOFLOW_TABLE
from cmtmae_mm.labels.yolo_metadata import YAML_SUFFIXES, yaml_splits
from cmtmae_mm.runtime.files import is_hidden
from cmtmae_mm.runtime.locks import WORK_FOLDER_MARK

Splits = dict[str, Split]  # under `train`, `val` and `test`


def splits_of(source: Path, is_dense: bool) -> Splits:
    """Returns the splits of a file or folder of labels, or none if it is not split.

    `is_dense` says that the labels are boxes or masks, and not classes.
    """
    if not source.exists():
        raise UserError(f"There is no folder or file {source}.")
    if source.is_file():
        return _splits_in_file(source, is_dense)
    if (source / ROBOFLOW_TABLE).is_file():
        return {}
    if not is_dense:
        return _split_folders(source, is_dense)
    return (
        _splits_in_index_file(source)
        or _named_splits(source.glob("annotations/instances_*.json"))
        or _split_folders(source, is_dense)
        or _split_folders(source / "images", is_dense)
        or _voc_lists(source)
    )


def _splits_in_file(file: Path, is_dense: bool) -> Splits:
    suffix = file.suffix.lower()
    if not is_dense:
        names = table_splits(file)
    elif suffix in YAML_SUFFIXES:
        names = set(yaml_splits(file))
    elif suffix == ".xml":
        names = cvat_splits(file)
    else:
        names = set()
    return {name: Split(file, name) for name in names}


def _splits_in_index_file(root: Path) -> Splits:
    """Returns the splits in YOLO's data.yaml or CVAT's XML, if the root has just one such file."""
    files = [
        file
        for file in sorted(root.glob("data*.y*ml"))
        if file.suffix in YAML_SUFFIXES and "train" in yaml_splits(file, must_exist=False)
    ]
    files += root.glob(CVAT_FILE)
    return _splits_in_file(files[0], is_dense=True) if len(files) == 1 else {}


def _split_folders(root: Path, is_dense: bool) -> Splits:
    """Returns the subfolders that are splits. Among other folders, a `train` may be a class."""
    folders = [
        path
        for path in root.glob("*/")
        if path.is_dir() and not is_hidden(path.name) and not (path / WORK_FOLDER_MARK).exists()
    ]
    splits = _named_splits(folders)
    has_only_splits = len(splits) == len(folders)
    if "val" in splits or has_only_splits or (is_dense and len(splits) > 1):
        return splits
    return {}


def _voc_lists(root: Path) -> Splits:
    """Returns VOC's split files for boxes, or those for masks in a set that has no boxes."""
    splits = _named_splits(root.glob("ImageSets/Main/*.txt"))
    if len(splits) < 2 and not (root / "Annotations").is_dir():
        splits = _named_splits(root.glob(f"{VOC_MASK_LISTS}/*.txt"))
    return splits if len(splits) > 1 else {}


def _named_splits(paths: Iterable[Path]) -> Splits:
    """Returns the paths that are named as splits, if one is for training and no two are rivals."""
    splits = {}
    trainval = None  # VOC's, which stands in for a missing `train`
    for path in paths:
        name = split_name(path.stem.removeprefix("instances_"))
        if name in splits:
            return {}
        if name:
            splits[name] = Split(path)
        elif path.stem == "trainval":
            trainval = trainval or path
    if trainval:
        splits.setdefault("train", Split(trainval))
    return splits if "train" in splits else {}
