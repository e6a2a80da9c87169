"""Shapes, which all the formats of boxes and outlines are read into, and what makes them.

Points are flat lists, as COCO has them: x, y, x, y and so on. RLE is COCO's run-length encoding
of a mask.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.data.text_files import read_json_file
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn

# LabelMe's two labels for regions that are no objects.
IGNORE_LABEL = "__ignore__"
BACKGROUND_LABEL = "_background_"
NON_OBJECT_LABELS = (IGNORE_LABEL, BACKGROUND_LABEL)

LARGEST_SHARE = 2  # of a photo's side; a box may cross the edge, but more than this is in pixels
FEWEST_POLYGON_VALUES = 6  # three points
ELLIPSE_POINTS = 64


class Shape(NamedTuple):
    """One box, outline, mask or line that was drawn on a photo."""

    name: str  # of its class
    box: list[float]  # left, top, right, bottom
    ignored: bool = False  # a crowd, or marked as difficult
    mask: Any = None  # a list of polygons, or a dict of RLE
    corners: list[float] | None = None  # of a rotated box, which `box` encloses
    stroke: list[float] | None = None  # the points of a line or a dot, which has no area
    group: object = None  # the outlines that share it and their name are one object


class AnnotatedPhoto(NamedTuple):
    path: Path
    source: str  # names its label file in a message
    shapes: list[Shape]
    size: tuple[float, float] | None = None  # its width and height, where the labels state them
    in_shares: bool = False  # the coordinates are shares of the photo's sides, and not pixels


class Annotations(NamedTuple):
    """All that a reader of one format returns."""

    photos: list[AnnotatedPhoto]
    classes: tuple[str, ...] = ()  # those that are declared, whether or not they occur
    paints_edges: bool = False  # a shape includes every pixel that its edge touches
    boxes_are_upright: bool = False  # its tool draws them on the turned photo, whatever `size` says
    notes: tuple[str, ...] = ()  # what the reader decided

    @property
    def shapes(self) -> list[Shape]:
        return [shape for photo in self.photos for shape in photo.shapes]


def json_keys(file: Path) -> set[str] | None:
    """Returns the outermost keys of a JSON file, which tell its format, or None if it is damaged.

    The file may have nothing to do with the labels, so damage only gets a warning.
    """
    try:
        content = read_json_file(file)
    except UserError as error:
        warn(str(error))
        return None
    return set(content) if isinstance(content, dict) else set()


def parse_numbers(texts: Any, where: str) -> list[float]:
    """Returns finite numbers, and refuses anything else."""
    try:
        numbers = [float(text) for text in texts]
        if all(math.isfinite(number) for number in numbers):
            return numbers
    except (TypeError, ValueError):
        pass
    raise UserError(f"{where} has {texts} where numbers belong.")


def parse_number(text: Any, where: str) -> float:
    return parse_numbers([text], where)[0]


def parse_size(width: Any, height: Any, where: str) -> tuple[float, float] | None:
    """Returns a photo's size as its labels state it, or None if a side is missing or 0."""
    width, height = parse_numbers([width or 0, height or 0], where)
    return (width, height) if width and height else None


def enclosing_box(points: list[float]) -> list[float]:
    xs, ys = points[0::2], points[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def corners_of(box: list[float]) -> list[float]:
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def polygon_shape(name: str, polygons: list[list[float]]) -> Shape:
    points = [value for polygon in polygons for value in polygon]
    return Shape(name, enclosing_box(points), mask=polygons)


def box_shape(name: str, box: list[float], degrees: float) -> Shape:
    """Makes a box that is rotated clockwise about its centre, as CVAT stores it."""
    if not degrees:
        return Shape(name, box)
    corners = _rotated(corners_of(box), degrees)
    return Shape(name, enclosing_box(corners), corners=corners)


def ellipse_shape(
    name: str, x: float, y: float, x_radius: float, y_radius: float, degrees: float = 0
) -> Shape:
    """Makes a polygon that follows the ellipse around `x` and `y`."""
    angles = np.linspace(0, 2 * math.pi, ELLIPSE_POINTS, endpoint=False)
    points = np.stack([x + x_radius * np.cos(angles), y + y_radius * np.sin(angles)], axis=1)
    return polygon_shape(name, [_rotated(points.ravel().tolist(), degrees)])


def _rotated(points: list[float], degrees: float) -> list[float]:
    """Rotates points about their mean, as complex numbers."""
    plane = np.array(points, float).view(complex)
    centre = plane.mean()
    rotated = centre + (plane - centre) * np.exp(1j * math.radians(degrees))
    return rotated.view(float).tolist()


def rle_shape(name: str, patch: np.ndarray, left: int, top: int, size: tuple[float, ...]) -> Shape:
    """Makes an RLE mask from a patch of booleans at a place in a photo of this width and height."""
    width, height = map(int, size)
    columns, rows = np.nonzero(patch.T)  # the runs go down the columns
    columns = columns + left
    rows = rows + top

    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    positions = (columns * height + rows)[is_inside]
    run_starts = np.setxor1d(positions, positions + 1)
    counts = np.diff([0, *run_starts, width * height]).tolist()

    box = [0, 0, 0, 0]
    if len(rows):
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    rle = {"size": [height, width], "counts": counts}
    return Shape(name, [float(edge) for edge in box], mask=rle)


def decode_rle(runs: dict) -> np.ndarray:
    """Returns the pixels of an RLE mask, whose counts may be a list or compressed."""
    from pycocotools.mask import decode, frPyObjects

    if isinstance(runs["counts"], list):
        height, width = runs["size"]
        runs = frPyObjects(runs, height, width)
    return decode(runs)
