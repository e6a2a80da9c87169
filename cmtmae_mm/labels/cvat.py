"""Reads the XML of "CVAT for images 1.1"."""

from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from cmtmae_mm.data.text_files import path_in, read_xml
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.names import class_name, split_name
from cmtmae_mm.labels.samples import read_each
from cmtmae_mm.labels.shapes import (
    FEWEST_POLYGON_VALUES,
    AnnotatedPhoto,
    Annotations,
    Shape,
    box_shape,
    ellipse_shape,
    parse_number,
    parse_numbers,
    polygon_shape,
    rle_shape,
)
from cmtmae_mm.runtime.console import warn

CVAT_FILE = "annotations.xml"
AREA_TAGS = ("box", "polygon", "ellipse", "mask")
AREA_LABEL_TYPES = ("any", "rectangle", *AREA_TAGS)
NO_GROUP = "0"
LARGEST_PATCH = 4  # in photos; a mask may cross the edge, but a larger one is a fault


def read_cvat(file: Path, split: str | None = None) -> Annotations:
    """Reads all the photos of an export, or those of one split."""
    root = read_xml(file)
    if root.find("track") is not None:
        raise UserError(f'{file} holds the tracks of a video. Export it as "CVAT for images".')
    images = root.findall("image")
    if root.tag != "annotations" or not images:
        raise UserError(f"{file} is not in CVAT's format. For VOC, give the folder of its files.")
    if split is not None:
        images = [image for image in images if _split_of(image) == split]

    tags = Counter(element.tag for image in images for element in image)
    unread = [f"{count:,} of kind `{tag}`" for tag, count in tags.items() if tag not in AREA_TAGS]
    if unread:
        warn(f"Left out the shapes without an area in {file}: {', '.join(unread)}.")

    photos = read_each(images, lambda image: _parse_image(image, file))
    classes = tuple(
        class_name(label.findtext("name"), file)
        for label in root.findall("meta/*/labels/label")
        if label.findtext("type", "any") in AREA_LABEL_TYPES
    )
    return Annotations(photos, classes)


def cvat_splits(file: Path) -> set[str]:
    """Returns the splits in a project's export."""
    return {_split_of(image) for image in read_xml(file).findall("image")}


def _split_of(image: Element) -> str:
    """Returns an image's split. A subset with any other name is for training."""
    return split_name(image.get("subset", "")) or "train"


def _parse_image(image: Element, file: Path) -> AnnotatedPhoto:
    name = image.get("name", "")
    where = f"{name} in {file}"
    width, height = parse_numbers([image.get("width"), image.get("height")], where)
    elements = [element for element in image if element.tag in AREA_TAGS]
    elements.sort(key=lambda element: parse_number(element.get("z_order", 0), where))
    shapes = []
    for element in elements:
        shape = _parse_shape(element, (width, height), where)
        group = element.get("group_id", NO_GROUP)
        shapes.append(shape if group == NO_GROUP else shape._replace(group=group))
    path = _photo_path(file.parent, image.get("subset", ""), name)
    return AnnotatedPhoto(path, where, shapes, size=(width, height))


def _photo_path(root: Path, subset: str, name: str) -> Path:
    for folder in (f"images/{subset}", "images", ""):
        path = path_in(root / folder, name)
        if path.is_file():
            return path
    return path_in(root / "images", name)  # for the message that it is missing


def _parse_shape(element: Element, photo_size: tuple[float, float], where: str) -> Shape:
    name = class_name(element.get("label"), where)
    degrees = parse_number(element.get("rotation", 0), where)
    if element.tag == "box":
        box = _attributes(element, ("xtl", "ytl", "xbr", "ybr"), where)
        return box_shape(name, box, degrees)
    if element.tag == "ellipse":
        x, y, x_radius, y_radius = _attributes(element, ("cx", "cy", "rx", "ry"), where)
        return ellipse_shape(name, x, y, x_radius, y_radius, degrees)
    if element.tag == "polygon":
        points = parse_numbers(element.get("points", "").replace(";", ",").split(","), where)
        if len(points) < FEWEST_POLYGON_VALUES or len(points) % 2:
            raise UserError(f"A polygon of {where} does not have three whole points.")
        return polygon_shape(name, [points])
    return _parse_mask(element, name, photo_size, where)


def _parse_mask(element: Element, name: str, photo_size: tuple[float, float], where: str) -> Shape:
    """Reads a patch whose runs go along its rows, and start with the background."""
    place = _attributes(element, ("left", "top", "width", "height"), where)
    left, top, width, height = map(int, place)
    runs = np.array(parse_numbers(element.get("rle", "").split(","), where), int)
    area = width * height
    largest_area = LARGEST_PATCH * photo_size[0] * photo_size[1]
    if min(width, height, runs.min()) < 0 or runs.sum() != area or area > largest_area:
        raise UserError(f"The runs of a mask of {where} do not fill its {width}x{height} pixels.")
    is_foreground = np.arange(len(runs)) % 2 == 1
    patch = np.repeat(is_foreground, runs).reshape(height, width)
    return rle_shape(name, patch, left, top, photo_size)


def _attributes(element: Element, keys: tuple[str, ...], where: str) -> list[float]:
    return parse_numbers([element.get(key) for key in keys], f"A {element.tag} of {where}")
