"""Boxes in any format, checked against their photos."""

from itertools import cycle
from pathlib import Path

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.formats import read_annotations
from cmtmae_mm.labels.labelme import BACKGROUND_LABEL, IGNORED_LABEL
from cmtmae_mm.labels.objects import Annotated, Object, outlined
from cmtmae_mm.labels.samples import (
    Labels,
    LeftOut,
    Sample,
    Say,
    check_size,
    in_class_order,
    lookalikes,
    photo_sample,
    read_each,
)
from cmtmae_mm.labels.yolo import LARGEST_SHARE
from cmtmae_mm.runtime.console import warn

NO_OBJECTS = (IGNORED_LABEL, BACKGROUND_LABEL)


def read_boxes(
    source: Path,
    classes: list[str] | None = None,
    left_out: LeftOut = None,
    split: str | None = None,
    say: Say = warn,
) -> Labels:
    """`classes` are the training set's, when `source` is the validation set."""
    found = read_annotations(source, left_out, split)
    for note in found.notes:
        say(note)
    shapes = [each for photo in found.photos for each in photo.objects]
    if others := sum(bool(each.stroke) or each.name in NO_OBJECTS for each in shapes):
        warn(f"Left out {others:,} lines, points and ignored regions of {source}.")
    photos = list(map(_instances, found.photos))
    used = {each.name for photo in photos for each in photo.objects}
    if alike := lookalikes(used):
        warn(f"{source} has {alike}, which are taken as two classes.")
    classes = classes or in_class_order({*found.classes, *used})
    numbers, empty = {name: number for number, name in enumerate(classes)}, []

    def read(annotated: Annotated) -> Sample:
        if unknown := {each.name for each in annotated.objects} - numbers.keys():
            raise UserError(
                f"{annotated.source} has the class {some(unknown)}, which --train lacks."
            )
        sample = _sample(annotated, numbers)
        lost = len(annotated.objects) - len(sample["instances"])
        empty.extend([f"{annotated.source} ({annotated.photo.name})"] * lost)
        return sample

    samples = read_each(photos, read)
    if empty:
        warn(f"Left out {len(empty):,} boxes without area inside their photo: {some(set(empty))}.")
    instances = [instance for sample in samples for instance in sample["instances"]]
    _check_usable(instances, source)
    if 0 < (bare := sum("mask" not in instance for instance in instances)) < len(instances):
        warn(f"{bare:,} of the {len(instances):,} boxes in {source} have no mask, so none is used.")
        for instance in instances:
            instance.pop("mask", None)
    return Labels(classes, samples)


def has_masks(samples: list[Sample]) -> bool:
    return any("mask" in instance for sample in samples for instance in sample.get("instances", ()))


def _check_usable(instances: list[dict], source: Path) -> None:
    if not instances:
        raise UserError(f"{source} holds no box with an area.")
    if max(max(instance["bbox"]) for instance in instances) <= LARGEST_SHARE:
        raise UserError(f"The boxes in {source} are shares of the photo's sides. Give pixels.")
    if ignored := sum(instance["ignore_flag"] for instance in instances):
        marked = f"boxes in {source} are marked `iscrowd` or `difficult`"
        if ignored == len(instances):
            raise UserError(f"All the {marked}. Set that to 0 for those to be learnt.")
        warn(f"{ignored:,} of the {len(instances):,} {marked}, and are not learnt or scored.")


def _instances(annotated: Annotated) -> Annotated:
    """Joins the outlines of a group, and leaves out what is no object."""
    objects: dict[object, Object] = {}
    for index, each in enumerate(annotated.objects):
        key = (
            index
            if each.group is None or not isinstance(each.mask, list)
            else (each.name, str(each.group))
        )
        objects[key] = (
            outlined(each.name, objects[key].mask + each.mask) if key in objects else each
        )
    kept = [each for each in objects.values() if not each.stroke and each.name not in NO_OBJECTS]
    return annotated._replace(objects=kept)


def annotated_photo(annotated: Annotated) -> Sample:
    if not annotated.photo.is_file():
        raise UserError(f"{annotated.source} is for {annotated.photo}, which does not exist.")
    sample = photo_sample(annotated.photo)
    if annotated.size:
        check_size(sample, *annotated.size, annotated.source)
    for each in annotated.objects:
        if isinstance(each.mask, dict):
            height, width = each.mask["size"]
            check_size(sample, width, height, f"A mask in {annotated.source}")
    return sample


def _sample(annotated: Annotated, numbers: dict[str, int]) -> Sample:
    """Boxes are cut at the photo's edges, and those that are left without area are dropped."""
    sample = annotated_photo(annotated)
    sides = sample["width"], sample["height"]

    def in_pixels(points: list[float]) -> list[float]:
        scales = cycle(sides if annotated.in_shares else [1])
        return [round(value * scale, 2) for value, scale in zip(points, scales, strict=False)]

    instances = []
    for name, corners, ignored, mask, *_ in annotated.objects:
        box = [
            min(max(0.0, v), side) for v, side in zip(in_pixels(corners), 2 * sides, strict=True)
        ]
        if box[2] > box[0] and box[3] > box[1]:
            instance = {"bbox": box, "bbox_label": numbers[name], "ignore_flag": int(ignored)}
            if isinstance(mask, list):
                mask = list(map(in_pixels, mask))
            instances.append(instance | ({"mask": mask} if mask else {}))
    return sample | {"instances": instances}
