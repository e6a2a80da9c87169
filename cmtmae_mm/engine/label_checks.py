"""Checks the labels of a stock segmentation or detection data set before it is trained on.

The checks are those of `labels/`. Here they go by what mmseg and mmdet will make of the files.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object

from cmtmae_mm.data.decode import measure
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.mask_values import Survey
from cmtmae_mm.labels.samples import IGNORED, Sample, check_size, read_each

USE_FINETUNE = "`cmtmae finetune` reads such labels as they are."
ADE_CLASSES = 150
# ADE20K numbers its classes from the most frequent, and a few of its photos show many of them.
ADE_COMMONEST = 6
ADE_FEWEST_SEEN = 8


def check_labels(dataset: Any, model: Any, share: slice, is_training: bool) -> None:
    """Checks this `share` of the data set's samples against the model's heads."""
    if not hasattr(dataset, "get_data_info"):
        return
    indices = range(len(dataset))[share]
    if hasattr(model, "decode_head"):
        survey = Survey()
        read_each(indices, lambda index: _check_mask(dataset.get_data_info(index), survey))
        if survey.pixels:
            _check_mask_values(survey, dataset.get_data_info(0), model.decode_head.num_classes)
        if is_training and type(dataset).__name__ == "ADE20KDataset":
            _check_is_ade20k(survey, dataset.get_data_info(0))
    elif hasattr(model, "roi_head"):
        needs_masks = model.roi_head.with_mask and not getattr(dataset, "test_mode", False)
        read_each(indices, lambda index: _check_boxes(dataset.get_data_info(index), needs_masks))


def _check_mask(sample: Sample, survey: Survey) -> None:
    mask = sample.get("seg_map_path")
    if mask:
        photo = _photo_header(sample)
        width, height = survey.add(Path(mask))
        check_size(photo, width, height, mask)


def _check_boxes(sample: Sample, needs_masks: bool) -> None:
    check_size(_photo_header(sample), sample["width"], sample["height"], "The annotation")
    if needs_masks and any("mask" not in instance for instance in sample["instances"]):
        raise UserError(
            f"A box of {sample['img_path']} has no mask, while others do.\n{USE_FINETUNE}"
        )


def _photo_header(sample: Sample) -> Sample:
    """Returns the photo's size. `photo_sample` would also decode and digest all of COCO."""
    try:
        width, height, turned = measure(Path(sample["img_path"]), decode=False)
    except UserError as error:  # as a `DamagedImage` it would be skipped, which mmdet cannot do
        raise UserError(str(error)) from None
    return {"img_path": sample["img_path"], "width": width, "height": height, "turned": turned}


def _check_mask_values(survey: Survey, sample: Sample, classes: int) -> None:
    if survey.is_black_and_white():
        raise UserError(
            f"The masks, such as {survey.first_in[max(survey.pixels)]}, are black and white, and "
            f"mmseg would ignore their white.\n{USE_FINETUNE}"
        )
    values = [value for value in survey.pixels if value != IGNORED]
    label_map = sample.get("label_map") or {}  # mmseg's, for a subset of ADE20K's classes
    named_classes = len(set(label_map.values()) - {IGNORED})
    if label_map and max(values, default=0) < named_classes:
        raise UserError(
            "The classes have ADE20K's names, so mmseg would expect its numbers, but the masks "
            "count from 0. Give each data set type='BaseSegDataset', and the heads num_classes."
        )
    allowed = label_map or range(classes + 1 if sample.get("reduce_zero_label") else classes)
    wrong = [value for value in values if value not in allowed]
    if wrong:
        raise UserError(
            f"{survey.first_in[wrong[0]]} has a value outside the head's {classes} classes; "
            f"the masks have {some([str(value) for value in wrong])}.\n{USE_FINETUNE}"
        )


def _check_is_ade20k(survey: Survey, sample: Sample) -> None:
    values_by_rank = all_gather_object(set(survey.pixels))
    values = set().union(*values_by_rank) - {0, IGNORED}
    mask = Path(sample.get("seg_map_path", ""))
    if values and not _could_be_ade20k(values, mask.name):
        raise UserError(
            f"The masks in {mask.parent} are not ADE20K's, whose class names they would get.\n"
            "Name your own classes, from value 0 on: --cfg-options "
            "train_dataloader.dataset.metainfo.classes=soil,crop,weed"
        )


def _could_be_ade20k(values: Collection[int], file_name: str) -> bool:
    """A sample of ADE20K has scattered values, while other masks count up or have a few codes."""
    counts_up = max(values) == len(values)
    if counts_up:
        return len(values) == ADE_CLASSES
    if file_name.startswith("ADE_") or len(values) > ADE_CLASSES / 2:
        return True
    is_scattered = max(values) > 2 * len(values)
    return is_scattered and len(values) >= ADE_FEWEST_SEEN and min(values) <= ADE_COMMONEST
