"""Fits a benchmark config to a user's own classes, and class folders to a trained head."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.engine.data_root import data_sections, training_set
from cmtmae_mm.engine.label_checks import USE_FINETUNE
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.coco import read_categories
from cmtmae_mm.labels.stock import ClassFolders
from cmtmae_mm.weights.checkpoints import Checkpoint


def fit_to_labels(config: Config) -> None:
    """Acts where a stock data set would refuse the user's classes, or give them the wrong names."""
    dataset_type = type_name(training_set(config))
    if dataset_type == "CocoDataset":
        _fit_to_coco(config)
    elif dataset_type == "ADE20KDataset":
        _fit_to_named_masks(config)


def _fit_to_named_masks(config: Config) -> None:
    ade_classes = import_module("mmseg.datasets").ADE20KDataset.METAINFO["classes"]
    metainfo = dict(training_set(config).get("metainfo") or {})
    classes = metainfo.get("classes", ade_classes)
    if set(classes) <= set(ade_classes):
        return
    for dataset in _datasets(config, "ADE20KDataset"):
        dataset["type"] = "BaseSegDataset"
        dataset["metainfo"] = {**metainfo, **(dataset.get("metainfo") or {})}
    _resize_heads(config.model, len(ade_classes), len(classes))


def _fit_to_coco(config: Config) -> None:
    coco_classes = import_module("mmdet.datasets").CocoDataset.METAINFO["classes"]
    metainfo = dict(training_set(config).get("metainfo") or {})
    file = _ann_file(training_set(config))
    if file.is_file():
        categories, has_masks = read_categories(file)
        named = metainfo.get("classes")
        metainfo["classes"] = tuple(named or _with_rest_of_coco(categories, coco_classes))
        _check_numbering(config, file, categories, metainfo["classes"])
        if not has_masks and type_name(config.model) == "MaskRCNN":
            _drop_masks(config)

    classes = tuple(metainfo.get("classes", coco_classes))
    if classes == tuple(coco_classes):
        return
    for dataset in _datasets(config, "CocoDataset"):
        dataset["type"] = "CocoDataset"
        dataset["metainfo"] = {**metainfo, **(dataset.get("metainfo") or {})}
    if not set(classes) <= set(coco_classes):
        _resize_heads(config.model, len(coco_classes), len(classes))


def _with_rest_of_coco(categories: list[str], coco_classes: Sequence[str]) -> list[str]:
    """With some of COCO's own classes, the head keeps its size, and the others come last."""
    if not set(categories) <= set(coco_classes):
        return categories
    return categories + [name for name in coco_classes if name not in categories]


def _check_numbering(
    config: Config, train_file: Path, categories: list[str], classes: tuple[str, ...]
) -> None:
    """`CocoDataset` numbers the classes in each file's order, whatever `metainfo` says."""

    def is_in_order(listed: list[str]) -> bool:
        present = tuple(name for name in listed if name in classes)
        return classes[: len(present)] == present

    if not is_in_order(categories):
        order = ", ".join(name for name in categories if name in classes)
        raise UserError(f"metainfo.classes must follow the order in {train_file}: {order}.")
    scored_sets = sections([config.get("val_dataloader"), config.get("test_dataloader")])
    files = {_ann_file(dataset) for dataset in scored_sets if type_name(dataset) == "CocoDataset"}
    for file in filter(Path.is_file, files - {train_file}):
        if not is_in_order(read_categories(file)[0]):
            raise UserError(
                f"{file} must list the categories of {train_file}, in the same order.\n"
                f"{USE_FINETUNE}"
            )


def _ann_file(dataset: dict) -> Path:
    return Path(dataset.get("data_root") or "", dataset.get("ann_file", ""))


def _drop_masks(config: Config) -> None:
    """Makes a Faster R-CNN of the Mask R-CNN, and neither loads nor scores masks."""
    config.model["type"] = "FasterRCNN"
    config.model["data_preprocessor"]["pad_mask"] = False
    del config.model["roi_head"]["mask_head"]
    del config.model["roi_head"]["mask_roi_extractor"]
    for section in data_sections(config):
        if section.get("with_mask"):
            section["with_mask"] = False
        if type_name(section) == "CocoMetric":
            section["metric"] = "bbox"


def _datasets(config: Config, dataset_type: str) -> list[dict]:
    return [section for section in data_sections(config) if type_name(section) == dataset_type]


def _resize_heads(model: Any, old_classes: int, new_classes: int) -> None:
    for section in sections(model):
        if section.get("num_classes") == old_classes:
            section["num_classes"] = new_classes


def follow_trained_classes(dataset: ClassFolders, checkpoint: Checkpoint, may_differ: bool) -> None:
    """Gives each folder the number that its class has in the checkpoint's head.

    Args:
        may_differ: The head is trained anew, so other classes are no mistake.
    """
    folders = dataset.metainfo["classes"]
    dataset_meta = checkpoint.meta.get("dataset_meta") or {}
    trained = [str(name) for name in dataset_meta.get("classes") or ()]
    order = _folders_in_order(folders, trained)
    if order:
        dataset.renumber(order)
    elif trained and not may_differ:
        raise UserError(
            f"{checkpoint.path} was trained on the classes {some(trained)}, and the folders are "
            f"{some(folders)}.\nGive the folders those names, or their numbers from 0."
        )


def _folders_in_order(folders: Sequence[str], trained: list[str]) -> list[str] | None:
    """Matches folders to classes by name. Failing that, the names 0 to N are class numbers."""
    if sorted(folders) == sorted(trained):
        return trained
    if not all(map(str.isdecimal, folders)):
        return None
    if trained and all(map(str.isdecimal, trained)):
        head_numbers = [int(name) for name in trained]
    else:
        head_numbers = list(range(len(folders)))
    by_number = {int(name): name for name in folders}
    if sorted(by_number) != sorted(head_numbers):
        return None
    return [by_number[number] for number in head_numbers]
