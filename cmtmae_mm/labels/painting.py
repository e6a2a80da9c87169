"""Makes samples with masks, by painting the shapes that an annotation tool saved."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.cvat import CVAT_FILE
from cmtmae_mm.labels.formats import checked_photo_sample, read_annotations
from cmtmae_mm.labels.labelme import holds_labelme_files
from cmtmae_mm.labels.mask_pairs import has_mask_files
from cmtmae_mm.labels.mask_schemes import BACKGROUND
from cmtmae_mm.labels.masks import with_mask
from cmtmae_mm.labels.names import check_known, describe_lookalikes, in_class_order
from cmtmae_mm.labels.samples import IGNORED, LabelSets, LeftOut, Sample, Split, read_each
from cmtmae_mm.labels.shapes import (
    BACKGROUND_LABEL,
    IGNORE_LABEL,
    NON_OBJECT_LABELS,
    AnnotatedPhoto,
    Annotations,
    Shape,
    corners_of,
    decode_rle,
)
from cmtmae_mm.runtime.console import warn

LABELME_LINE_WIDTH = 10  # in pixels


def paint_masks(
    splits: list[Split], left_out: LeftOut, folder: Path, classes: list[str] | None
) -> LabelSets:
    """Paints a mask for each photo into `folder`, and returns each split's samples.

    The first split gives the classes, unless a model's `classes` are given.
    """
    annotation_sets = [read_annotations(split.path, left_out, split.name) for split in splits]
    drawn_classes = _drawn_classes(annotation_sets[0], splits[0].path)
    classes = classes or [BACKGROUND, *drawn_classes]
    number_of = {BACKGROUND: 0, BACKGROUND_LABEL: 0}
    number_of |= {name: number for number, name in enumerate(classes)}
    number_of[IGNORE_LABEL] = IGNORED
    used = {shape.name for shape in annotation_sets[-1].shapes}
    check_known(used - {BACKGROUND, BACKGROUND_LABEL, IGNORE_LABEL}, classes, splits[-1].path)

    def make_sample(photo: AnnotatedPhoto, with_edges: bool) -> Sample:
        sample = checked_photo_sample(photo)
        mask = _paint(photo, sample["width"], sample["height"], number_of, with_edges)
        return with_mask(sample, mask, folder)

    sets = [
        read_each(annotations.photos, partial(make_sample, with_edges=annotations.paints_edges))
        for annotations in annotation_sets
    ]
    return LabelSets(classes, sets, _describe_painting(annotation_sets, background=classes[0]))


def holds_shapes(source: Path) -> bool:
    """Tells whether a source's masks are to be painted. Any mask files win over shapes."""
    if has_mask_files(source):
        return False
    if source.is_file():
        return True
    is_yolo = "images" in source.absolute().parts[-2:] or any(source.glob("labels/**/*.txt"))
    has_json = any(source.glob("*.json")) or any(source.glob("annotations/*.json"))
    return is_yolo or has_json or (source / CVAT_FILE).is_file() or holds_labelme_files(source)


def _drawn_classes(annotations: Annotations, source: Path) -> list[str]:
    """Returns the classes that are declared or drawn, without the background."""
    used = {shape.name for shape in annotations.shapes}
    names = {*annotations.classes, *used} - {*NON_OBJECT_LABELS, BACKGROUND}
    if used.isdisjoint(names) or len(names) >= IGNORED:
        raise UserError(f"{source} must hold shapes of 1 to {IGNORED - 1} classes.")
    lookalikes = describe_lookalikes(names)
    if lookalikes:
        warn(f"{source} has {lookalikes}, which are taken as two classes.")
    return in_class_order(names)


def _describe_painting(annotation_sets: list[Annotations], background: str) -> list[str]:
    shapes = [shape for annotations in annotation_sets for shape in annotations.shapes]
    summary = f"Masks are painted from {len(shapes):,} shapes, and the rest is {background}."
    boxes = sum(not shape.mask and not shape.stroke for shape in shapes)
    if boxes:
        summary += f" {boxes:,} of them are boxes, which are filled."
    notes = dict.fromkeys(note for annotations in annotation_sets for note in annotations.notes)
    return [summary, *notes]


def _paint(
    photo: AnnotatedPhoto, width: int, height: int, number_of: dict[str, int], with_edges: bool
) -> np.ndarray:
    """Returns each pixel's class number. A later shape covers an earlier one."""
    mask = np.zeros((height, width), np.uint8)
    scale = (width, height) if photo.in_shares else (1, 1)
    for shape in photo.shapes:
        if isinstance(shape.mask, dict):
            covered = decode_rle(shape.mask) > 0
        elif shape.stroke:
            covered = _draw_stroke(shape.stroke, width, height)
        elif with_edges:
            covered = _fill_with_edges(_polygons(shape, scale), width, height)
        else:
            covered = _fill_by_centres(_polygons(shape, scale), width, height)
        mask[covered] = number_of[shape.name]
    return mask


def _polygons(shape: Shape, scale: tuple[int, int]) -> list[list[float]]:
    """Returns a shape's outlines in pixels. A box's outline is its corners."""
    polygons = shape.mask or [shape.corners or corners_of(shape.box)]
    return [(np.reshape(polygon, (-1, 2)) * scale).ravel().tolist() for polygon in polygons]


def _fill_by_centres(polygons: list[list[float]], width: int, height: int) -> np.ndarray:
    """Covers the pixels whose centres lie inside, as COCO and CVAT do."""
    from pycocotools.mask import frPyObjects, merge

    return decode_rle(merge(frPyObjects(polygons, height, width))) > 0


def _fill_with_edges(polygons: list[list[float]], width: int, height: int) -> np.ndarray:
    """Covers the pixels on the edge too, as LabelMe does."""
    canvas = Image.new("1", (width, height))
    for polygon in polygons:
        ImageDraw.Draw(canvas).polygon(polygon, fill=1, outline=1)
    return np.asarray(canvas)


def _draw_stroke(points: list[float], width: int, height: int) -> np.ndarray:
    """Covers a dot or a line as LabelMe does, whose files alone have them."""
    canvas = Image.new("1", (width, height))
    pen = ImageDraw.Draw(canvas)
    if len(points) == 2:
        pen.circle(points, radius=LABELME_LINE_WIDTH / 2, fill=1)
    else:
        pen.line(points, fill=1, width=LABELME_LINE_WIDTH)
    return np.asarray(canvas)
