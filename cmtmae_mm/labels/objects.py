"""What the formats of boxes and outlines are read into."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.errors import UserError


class Object(NamedTuple):
    name: str
    box: list[float]  # left, top, right, bottom
    ignored: bool = False  # a crowd, or marked as difficult
    mask: Any = None  # COCO's polygons or run lengths
    corners: list[float] | None = None  # of a turned box, which `box` encloses
    stroke: list[float] | None = None  # the points of a line, which has no box
    group: object = None  # the outlines that share it and their name are one object


class Annotated(NamedTuple):
    photo: Path
    source: str  # names the label in a complaint
    objects: list[Object]
    size: tuple[float, float] | None = None  # the photo's, where the format records it
    in_shares: bool = False  # of the photo's sides, and not in pixels


class Annotations(NamedTuple):
    photos: list[Annotated]
    classes: tuple[str, ...] = ()  # those that are declared, whether or not they occur
    paints_edges: bool = False  # a shape includes every pixel that its edge touches
    boxes_are_upright: bool = False  # its tool draws them on the turned photo, whatever `size` says
    notes: tuple[str, ...] = ()  # what the reader decided


def numbers(texts: Any, where: str) -> list[float]:
    try:
        values = [float(text) for text in texts]
    except (TypeError, ValueError):
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise UserError(f"{where} has {texts} where numbers belong.")
    return values


def enclosing(points: list[float]) -> list[float]:
    xs, ys = points[0::2], points[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def outlined(name: str, polygons: list[list[float]]) -> Object:
    return Object(name, enclosing([v for polygon in polygons for v in polygon]), mask=polygons)


def corners_of(box: list[float]) -> list[float]:
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def turned_box(name: str, box: list[float], degrees: float) -> Object:
    """CVAT stores the upright box, and turns it clockwise about its centre."""
    if not degrees:
        return Object(name, box)
    corners = _turned(corners_of(box), degrees)
    return Object(name, enclosing(corners), corners=corners)


def ellipse(
    name: str, x: float, y: float, across: float, down: float, degrees: float = 0
) -> Object:
    """From its centre and radii."""
    angles = np.linspace(0, 2 * math.pi, 64, endpoint=False)
    points = np.stack([x + across * np.cos(angles), y + down * np.sin(angles)], 1)
    return outlined(name, [_turned(points.ravel().tolist(), degrees)])


def painted(name: str, patch: np.ndarray, left: int, top: int, size: tuple[float, ...]) -> Object:
    """From a patch of booleans at a place in a photo of this width and height."""
    width, height = map(int, size)
    columns, rows = np.nonzero(patch.T)  # COCO's runs go down the columns
    columns, rows = columns + left, rows + top
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    places = (columns * height + rows)[inside]
    changes = np.setxor1d(places, places + 1)
    runs = {"size": [height, width], "counts": np.diff([0, *changes, width * height]).tolist()}
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [0] * 4
    return Object(name, list(map(float, box)), mask=runs)


def decoded(runs: dict) -> np.ndarray:
    from pycocotools.mask import decode, frPyObjects

    return decode(frPyObjects(runs, *runs["size"]) if isinstance(runs["counts"], list) else runs)


def _turned(points: list[float], degrees: float) -> list[float]:
    plane = np.array(points, float).view(complex)
    turned = plane.mean() + (plane - plane.mean()) * np.exp(1j * math.radians(degrees))
    return turned.view(float).tolist()
