"""Makes samples with boxes, and any outlines, from labels in any format."""

from pathlib import Path
from typing import Any

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.formats import checked_photo_sample, read_annotations
from cmtmae_mm.labels.names import check_known, describe_lookalikes, in_class_order
from cmtmae_mm.labels.samples import Labels, LeftOut, Sample, Say, read_each
from cmtmae_mm.labels.shapes import (
    LARGEST_SHARE,
    NON_OBJECT_LABELS,
    AnnotatedPhoto,
    Annotations,
    Shape,
    polygon_shape,
)
from cmtmae_mm.runtime.console import warn

Instance = dict[str, Any]  # mmdet's `bbox`, `bbox_label`, `ignore_flag` and any `mask`


def read_boxes(
    source: Path,
    classes: list[str] | None = None,
    left_out: LeftOut = None,
    split: str | None = None,
    say: Say = warn,
) -> Labels:
    """Returns a sample for each photo, whose `instances` are its objects.

    `classes` are the training set's, when `source` is the validation set.
    """
    annotations = read_annotations(source, left_out, split)
    for note in annotations.notes:
        say(note)
    annotations = _one_shape_per_object(annotations, source)

    used = {shape.name for shape in annotations.shapes}
    lookalikes = describe_lookalikes(used)
    if lookalikes:
        warn(f"{source} has {lookalikes}, which are taken as two classes.")
    classes = classes or in_class_order({*annotations.classes, *used})

    samples = _box_samples(annotations.photos, classes)
    instances = [instance for sample in samples for instance in sample["instances"]]
    _check_usable(instances, source)
    _drop_masks_unless_all_have_one(instances, source)
    return Labels(classes, samples)


def has_masks(samples: list[Sample]) -> bool:
    """Tells whether the boxes come with outlines or masks."""
    return any("mask" in instance for sample in samples for instance in sample.get("instances", ()))


def _one_shape_per_object(annotations: Annotations, source: Path) -> Annotations:
    non_objects = sum(not _is_object(shape) for shape in annotations.shapes)
    if non_objects:
        warn(f"Left out {non_objects:,} lines, points and ignored regions of {source}.")
    photos = []
    for photo in annotations.photos:
        objects = [shape for shape in photo.shapes if _is_object(shape)]
        photos.append(photo._replace(shapes=_join_groups(objects)))
    return annotations._replace(photos=photos)


def _is_object(shape: Shape) -> bool:
    return not shape.stroke and shape.name not in NON_OBJECT_LABELS


def _join_groups(shapes: list[Shape]) -> list[Shape]:
    """Joins the outlines of one group and class, in the place of the first."""
    joined: dict[object, Shape] = {}
    for index, shape in enumerate(shapes):
        is_grouped_outline = shape.group is not None and isinstance(shape.mask, list)
        key = (shape.name, str(shape.group)) if is_grouped_outline else index
        if key in joined:
            joined[key] = polygon_shape(shape.name, joined[key].mask + shape.mask)
        else:
            joined[key] = shape
    return list(joined.values())


def _box_samples(photos: list[AnnotatedPhoto], classes: list[str]) -> list[Sample]:
    number_of = {name: number for number, name in enumerate(classes)}
    empty_boxes = []  # where each one is

    def make_sample(photo: AnnotatedPhoto) -> Sample:
        check_known((shape.name for shape in photo.shapes), classes, photo.source)
        sample = checked_photo_sample(photo)
        instances = []
        for shape in photo.shapes:
            instance = _make_instance(shape, number_of[shape.name], sample, photo.in_shares)
            left, top, right, bottom = instance["bbox"]
            if right > left and bottom > top:
                instances.append(instance)
            else:
                empty_boxes.append(f"{photo.source} ({photo.path.name})")
        return sample | {"instances": instances}

    samples = read_each(photos, make_sample)
    if empty_boxes:
        warn(
            f"Left out {len(empty_boxes):,} boxes without area inside their photo: "
            f"{some(set(empty_boxes))}."
        )
    return samples


def _make_instance(shape: Shape, label: int, sample: Sample, in_shares: bool) -> Instance:
    """Returns a shape in pixels, with its box cut at the photo's edges."""
    width, height = sample["width"], sample["height"]
    scale = (width, height) if in_shares else (1, 1)
    edges = zip(_scaled_points(shape.box, scale), (width, height, width, height), strict=True)
    box = [min(max(0.0, edge), limit) for edge, limit in edges]
    instance = {"bbox": box, "bbox_label": label, "ignore_flag": int(shape.ignored)}
    if isinstance(shape.mask, list):
        instance["mask"] = [_scaled_points(polygon, scale) for polygon in shape.mask]
    elif shape.mask:
        instance["mask"] = shape.mask
    return instance


def _scaled_points(points: list[float], scale: tuple[int, int]) -> list[float]:
    return [round(value * scale[index % 2], 2) for index, value in enumerate(points)]


def _check_usable(instances: list[Instance], source: Path) -> None:
    if not instances:
        raise UserError(f"{source} holds no box with an area.")
    if max(max(instance["bbox"]) for instance in instances) <= LARGEST_SHARE:
        raise UserError(f"The boxes in {source} are shares of the photo's sides. Give pixels.")
    ignored = sum(instance["ignore_flag"] for instance in instances)
    are_marked = f"boxes in {source} are marked `iscrowd` or `difficult`"
    if ignored == len(instances):
        raise UserError(f"All the {are_marked}. Set that to 0 for those to be learnt.")
    if ignored:
        warn(f"{ignored:,} of the {len(instances):,} {are_marked}, and are not learnt or scored.")


def _drop_masks_unless_all_have_one(instances: list[Instance], source: Path) -> None:
    bare = sum("mask" not in instance for instance in instances)
    if 0 < bare < len(instances):
        warn(f"{bare:,} of the {len(instances):,} boxes in {source} have no mask, so none is used.")
        for instance in instances:
            instance.pop("mask", None)
