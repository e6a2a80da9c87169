"""Fits the benchmark configs to a user's own classes, and checks their labels before training."""

from collections.abc import Collection, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import all_gather_object

from cmtmae_mm.data.decode import measure
from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.coco import read_categories
from cmtmae_mm.labels.mask_values import Survey
from cmtmae_mm.labels.samples import IGNORED, Sample, check_size, read_each
from cmtmae_mm.labels.stock import ClassFolders
from cmtmae_mm.weights.checkpoints import Checkpoint

LIBRARIES = {"CocoDataset": "mmdet", "ADE20KDataset": "mmseg"}
FINETUNE = "`cmtmae finetune` reads such labels as they are."
# ADE20K numbers its classes from the most frequent, and a few of its photos show many of them.
ADE_CLASSES, ADE_COMMONEST, ADE_FEWEST_SEEN = 150, 6, 8


def fit_to_labels(config: Config) -> None:
    """Acts where a stock data set would refuse the classes, or give them the wrong names."""
    dataset = (config.get("train_dataloader") or {}).get("dataset") or {}
    if (kind := type_name(dataset)) not in LIBRARIES:
        return
    usual = getattr(import_module(f"{LIBRARIES[kind]}.datasets"), kind).METAINFO["classes"]
    metainfo = dict(dataset.get("metainfo") or {})
    if kind == "CocoDataset" and (file := _ann_file(dataset)).is_file():
        metainfo |= _fit_to_coco(config, file, metainfo.get("classes"), usual)
    classes = metainfo.get("classes", usual)
    own = not set(classes) <= set(usual)
    if tuple(classes) == tuple(usual) or not (own or kind == "CocoDataset"):
        return
    for section in sections([config[key] for key in config if key.endswith("_dataloader")]):
        if type_name(section) == kind:
            section["metainfo"] = {**metainfo, **(section.get("metainfo") or {})}
            section["type"] = kind.replace("ADE20K", "BaseSeg")
    for section in sections(config.model):
        if own and section.get("num_classes") == len(usual):
            section["num_classes"] = len(classes)


def _fit_to_coco(config: Config, file: Path, given: Any, usual: tuple[str, ...]) -> dict[str, Any]:
    names, has_masks = read_categories(file)
    # With some of COCO's own classes, the head keeps its size, and the others come last.
    absent = [name for name in usual if name not in names] if set(names) <= set(usual) else []
    classes = list(given or (*names, *absent))
    if not _numbers_alike(names, classes):
        present = ", ".join(name for name in names if name in classes)
        raise UserError(f"metainfo.classes must follow the order in {file}: {present}.")
    loaders = sections([config.get(key) for key in ("val_dataloader", "test_dataloader")])
    for other in {_ann_file(each) for each in loaders if type_name(each) == "CocoDataset"} - {file}:
        if other.is_file() and not _numbers_alike(read_categories(other)[0], classes):
            raise UserError(
                f"{other} must list the categories of {file}, in the same order.\n{FINETUNE}"
            )
    if not has_masks and type_name(config.model) == "MaskRCNN":
        _drop_mask_head(config.model)
        for section in sections([config[k] for k in config if k.endswith(("loader", "evaluator"))]):
            if section.get("with_mask"):
                section["with_mask"] = False
            if type_name(section) == "CocoMetric":
                section["metric"] = "bbox"
    return {"classes": tuple(classes)}


def _ann_file(dataset: dict) -> Path:
    return Path(dataset.get("data_root") or "", dataset.get("ann_file", ""))


def _numbers_alike(categories: list[str], classes: list[str]) -> bool:
    """CocoDataset numbers the classes in each file's order, whatever `metainfo` says."""
    present = [name for name in categories if name in classes]
    return classes[: len(present)] == present


def follow_trained_classes(dataset: ClassFolders, checkpoint: Checkpoint, may_differ: bool) -> None:
    """Gives each folder the number that its class has in the checkpoint's head.

    Args:
        may_differ: The head is trained anew, so other classes are no mistake.
    """
    folders = dataset.metainfo["classes"]
    trained = (checkpoint.meta.get("dataset_meta") or {}).get("classes") or ()
    order = _folders_in_order(folders, [str(name) for name in trained])
    if order:
        dataset.renumber(order)
    elif trained and not may_differ:
        raise UserError(
            f"{checkpoint.path} was trained on the classes {some(trained)}, and the folders are "
            f"{some(folders)}.\nGive the folders those names, or their numbers from 0."
        )


def _folders_in_order(folders: Sequence[str], trained: list[str]) -> list[str] | None:
    """Folders match classes by name. Failing that, the names 0 to N are the classes' numbers."""
    if sorted(folders) == sorted(trained):
        return trained
    if not all(name.isdecimal() for name in folders):
        return None
    by_number = {int(name): name for name in folders}
    numbers = list(range(len(folders)))
    if trained and all(name.isdecimal() for name in trained):
        numbers = [int(name) for name in trained]
    if sorted(numbers) != sorted(by_number):
        return None
    return [by_number[number] for number in numbers]


def check_labels(dataset: Any, model: Any, share: slice, is_training: bool) -> None:
    """Checks this `share` of a segmentation or detection data set's samples."""
    if not hasattr(dataset, "get_data_info"):
        return
    indices, survey = range(len(dataset))[share], Survey()
    if hasattr(model, "decode_head"):
        read_each(indices, lambda index: _check_mask(dataset.get_data_info(index), survey))
        if survey.pixels:
            _check_values(survey, dataset.get_data_info(0), model.decode_head.num_classes)
        if is_training and type(dataset).__name__ == "ADE20KDataset":
            _check_is_ade20k(dataset.get_data_info(0), survey)
    elif hasattr(model, "roi_head"):
        masks = model.roi_head.with_mask and not getattr(dataset, "test_mode", False)
        read_each(indices, lambda index: _check_boxes(dataset.get_data_info(index), masks))


def _photo(info: Sample) -> Sample:
    try:
        width, height, turned = measure(Path(info["img_path"]), decode=False)
    except UserError as error:  # a stock data set cannot skip it
        raise UserError(str(error)) from None
    return {"img_path": info["img_path"], "width": width, "height": height, "turned": turned}


def _check_mask(info: Sample, survey: Survey) -> None:
    if mask := info.get("seg_map_path"):
        check_size(_photo(info), *survey.add(Path(mask)), mask)


def _check_values(survey: Survey, info: Sample, classes: int) -> None:
    if survey.is_black_and_white():
        raise UserError(
            f"The masks, such as {survey.first_in[max(survey.pixels)]}, are black and white, and "
            f"mmseg would ignore their white.\n{FINETUNE}"
        )
    numbers = info.get("label_map") or {}
    if numbers and max(survey.pixels.keys() - {IGNORED}, default=0) < len(
        {*numbers.values()} - {IGNORED}
    ):
        raise UserError(
            "The classes have ADE20K's names, so mmseg would expect its numbers, but the masks "
            "count from 0. Give each data set type='BaseSegDataset', and the heads num_classes."
        )
    known = numbers or range(classes + bool(info.get("reduce_zero_label")))
    if wrong := [value for value in survey.pixels if value not in known and value != IGNORED]:
        raise UserError(
            f"{survey.first_in[wrong[0]]} has a value outside the head's {classes} classes; "
            f"the masks have {some(list(map(str, wrong)))}.\n{FINETUNE}"
        )


def _check_is_ade20k(info: Sample, survey: Survey) -> None:
    values = set().union(*all_gather_object(set(survey.pixels))) - {0, IGNORED}
    mask = Path(info.get("seg_map_path", ""))
    if values and not _could_be_ade20k(values, mask.name):
        raise UserError(
            f"The masks in {mask.parent} are not ADE20K's, whose class names they would get.\n"
            "Name your own classes, from value 0 on: --cfg-options "
            "train_dataloader.dataset.metainfo.classes=soil,crop,weed"
        )


def _could_be_ade20k(values: Collection[int], file_name: str) -> bool:
    """A sample of ADE20K has scattered values, while other masks count up or have a few codes."""
    if max(values) == len(values):
        return len(values) == ADE_CLASSES
    if file_name.startswith("ADE_") or len(values) > ADE_CLASSES / 2:
        return True
    is_scattered = max(values) > 2 * len(values)
    return is_scattered and len(values) >= ADE_FEWEST_SEEN and min(values) <= ADE_COMMONEST


def _check_boxes(info: Sample, masks: bool) -> None:
    check_size(_photo(info), info["width"], info["height"], "The annotation")
    if masks and any("mask" not in instance for instance in info["instances"]):
        raise UserError(f"A box of {info['img_path']} has no mask, while others do.\n{FINETUNE}")


def _drop_mask_head(model: Any) -> None:
    model["type"] = "FasterRCNN"
    model["data_preprocessor"]["pad_mask"] = False
    del model["roi_head"]["mask_head"], model["roi_head"]["mask_roi_extractor"]
