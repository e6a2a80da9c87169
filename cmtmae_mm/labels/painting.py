"""Masks from the shapes that an annotation tool saved."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.boxes import NO_OBJECTS, annotated_photo
from cmtmae_mm.labels.cvat import CVAT_FILE
from cmtmae_mm.labels.formats import read_annotations
from cmtmae_mm.labels.labelme import IGNORED_LABEL, labelme_files
from cmtmae_mm.labels.mask_pairs import has_mask_files
from cmtmae_mm.labels.masks import with_mask
from cmtmae_mm.labels.objects import Annotated, Object, corners_of, decoded
from cmtmae_mm.labels.samples import (
    IGNORED,
    LabelSets,
    LeftOut,
    Sample,
    Split,
    in_class_order,
    lookalikes,
    read_each,
)
from cmtmae_mm.runtime.console import warn

BACKGROUND = "background"
LINE_WIDTH = 10  # LabelMe's, in pixels


def holds_shapes(source: Path) -> bool:
    """Where a folder has mask files too, they count."""
    if has_mask_files(source):
        return False
    if source.is_file():
        return True
    is_yolo = "images" in source.absolute().parts[-2:] or any(source.glob("labels/**/*.txt"))
    return (
        is_yolo
        or any([*source.glob("*.json"), *source.glob("annotations/*.json")])
        or (source / CVAT_FILE).is_file()
        or bool(labelme_files(source))
    )


def paint_masks(
    splits: list[Split], left_out: LeftOut, folder: Path, classes: list[str] | None
) -> LabelSets:
    """They are written to `folder`. A later shape covers an earlier one."""
    sets = [read_annotations(path, left_out, name) for path, name in splits]
    used = [{each.name for photo in own.photos for each in photo.objects} for own in sets]
    names = {*sets[0].classes, *used[0]} - {*NO_OBJECTS, BACKGROUND}
    if not used[0] & names or len(names) >= IGNORED:
        raise UserError(f"{splits[0].path} must hold shapes of 1 to {IGNORED - 1} classes.")
    if alike := lookalikes(names):
        warn(f"{splits[0].path} has {alike}, which are taken as two classes.")
    classes = classes or [BACKGROUND, *in_class_order(names)]
    numbers = dict.fromkeys((*NO_OBJECTS, BACKGROUND), 0) | {
        name: number for number, name in enumerate(classes)
    }
    if unknown := used[-1] - numbers.keys():
        raise UserError(f"{splits[-1].path} has the class {some(unknown)}, which --train lacks.")
    numbers[IGNORED_LABEL] = IGNORED

    def paint(annotated: Annotated, edges: bool) -> Sample:
        sample = annotated_photo(annotated)
        mask = np.zeros((sample["height"], sample["width"]), np.uint8)
        scale = mask.shape[::-1] if annotated.in_shares else (1, 1)
        for each in annotated.objects:
            mask[(_with_edges if edges else _by_centres)(each, mask.shape, scale)] = numbers[
                each.name
            ]
        return with_mask(sample, mask, folder)

    samples = [read_each(own.photos, partial(paint, edges=own.paints_edges)) for own in sets]
    shapes = [each for own in sets for photo in own.photos for each in photo.objects]
    note = f"Masks are painted from {len(shapes):,} shapes, and the rest is {classes[0]}."
    if boxes := sum(not each.mask and not each.stroke for each in shapes):
        note += f" {boxes:,} of them are boxes, which are filled."
    decisions = dict.fromkeys(decision for own in sets for decision in own.notes)
    return LabelSets(classes, samples, [note, *decisions])


def _polygons(shape: Object, scale: tuple[int, ...]) -> list[list[float]]:
    polygons = shape.mask or [shape.corners or corners_of(shape.box)]
    return [(np.reshape(polygon, (-1, 2)) * scale).ravel().tolist() for polygon in polygons]


def _by_centres(shape: Object, size: tuple[int, ...], scale: tuple[int, ...]) -> np.ndarray:
    """As COCO and CVAT do."""
    from pycocotools.mask import frPyObjects, merge

    if not isinstance(runs := shape.mask, dict):
        runs = merge(frPyObjects(_polygons(shape, scale), *size))
    return decoded(runs) > 0


def _with_edges(shape: Object, size: tuple[int, ...], scale: tuple[int, ...]) -> np.ndarray:
    """As LabelMe does."""
    if isinstance(shape.mask, dict):
        return _by_centres(shape, size, scale)
    pen = ImageDraw.Draw(canvas := Image.new("1", (size[1], size[0])))
    if shape.stroke and len(shape.stroke) == 2:
        pen.circle(shape.stroke, LINE_WIDTH / 2, 1)
    elif shape.stroke:
        pen.line(shape.stroke, 1, LINE_WIDTH)
    else:
        pen.polygon(_polygons(shape, scale)[0], fill=1, outline=1)
    return np.asarray(canvas)
