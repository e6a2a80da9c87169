"""The XML of "CVAT for images 1.1"."""

from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from cmtmae_mm.data.text_files import path_in, read_xml
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.objects import (
    Annotated,
    Annotations,
    Object,
    ellipse,
    numbers,
    outlined,
    painted,
    turned_box,
)
from cmtmae_mm.labels.samples import class_name, read_each, split_name
from cmtmae_mm.runtime.console import warn

CVAT_FILE = "annotations.xml"
SHAPES = ("box", "polygon", "ellipse", "mask")


def cvat_splits(file: Path) -> set[str]:
    """Those of a project's export. A subset of another name is for training."""
    return set(map(_split_of, read_xml(file).findall("image")))


def _split_of(image: Element) -> str:
    return split_name(image.get("subset", "")) or "train"


def read_cvat(file: Path, split: str | None = None) -> Annotations:
    root = read_xml(file)
    if root.find("track") is not None:
        raise UserError(f'{file} holds the tracks of a video. Export it as "CVAT for images".')
    if root.tag != "annotations" or not (images := root.findall("image")):
        raise UserError(f"{file} is not in CVAT's format. For VOC, give the folder of its files.")
    images = [image for image in images if split in (None, _split_of(image))]
    if others := Counter(
        shape.tag for image in images for shape in image if shape.tag not in SHAPES
    ):
        kinds = ", ".join(f"{count:,} of kind `{kind}`" for kind, count in others.items())
        warn(f"Left out the shapes without an area in {file}: {kinds}.")
    declared = (
        class_name(label.findtext("name"), file)
        for label in root.findall("meta/*/labels/label")
        if label.findtext("type", "any") in ("any", "rectangle", *SHAPES)
    )
    return Annotations(read_each(images, lambda image: _annotated(image, file)), tuple(declared))


def _annotated(image: Element, file: Path) -> Annotated:
    where = f"{(name := image.get('name', ''))} in {file}"
    width, height = numbers([image.get("width"), image.get("height")], where)
    shapes = [shape for shape in image if shape.tag in SHAPES]
    shapes.sort(key=lambda shape: numbers([shape.get("z_order", 0)], where))
    objects = [
        _object(shape, (width, height), where)._replace(group=_group(shape)) for shape in shapes
    ]
    folders = f"images/{image.get('subset', '')}", "images", ""
    places = [path_in(file.parent / folder, name) for folder in folders]
    return Annotated(next(filter(Path.is_file, places), places[1]), where, objects, (width, height))


def _object(shape: Element, size: tuple[float, float], where: str) -> Object:
    def values(*keys: str) -> list[float]:
        return numbers([shape.get(key) for key in keys], f"A {shape.tag} of {where}")

    name, (degrees,) = (
        class_name(shape.get("label"), where),
        numbers([shape.get("rotation", 0)], where),
    )
    if shape.tag == "box":
        return turned_box(name, values("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        x, y, across, down = values("cx", "cy", "rx", "ry")
        return ellipse(name, x, y, across, down, degrees)
    if shape.tag == "polygon":
        points = numbers(shape.get("points", "").replace(";", ",").split(","), where)
        if len(points) % 2 or len(points) < 6:
            raise UserError(f"A polygon of {where} does not have three whole points.")
        return outlined(name, [points])
    left, top, width, height = map(int, values("left", "top", "width", "height"))
    runs = np.array(numbers(shape.get("rle", "").split(","), where), int)  # along the rows, from 0
    if min(width, height, *runs) < 0 or not runs.sum() == width * height <= 4 * size[0] * size[1]:
        raise UserError(f"The runs of a mask of {where} do not fill its {width}x{height} pixels.")
    patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return painted(name, patch, left, top, size)


def _group(shape: Element) -> str | None:
    return None if shape.get("group_id") == "0" else shape.get("group_id")
