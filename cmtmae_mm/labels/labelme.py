"""Reads LabelMe's JSON files, one for each photo."""

import base64
import io
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cmtmae_mm.data.sources.folders import readable_suffixes, walk
from cmtmae_mm.data.text_files import path_in, read_json_file
from cmtmae_mm.errors import UserError, first_line, some
from cmtmae_mm.labels.names import class_name
from cmtmae_mm.labels.samples import read_each
from cmtmae_mm.labels.shapes import (
    FEWEST_POLYGON_VALUES,
    IGNORE_LABEL,
    AnnotatedPhoto,
    Annotations,
    Shape,
    ellipse_shape,
    enclosing_box,
    json_keys,
    parse_numbers,
    parse_size,
    polygon_shape,
    rle_shape,
)
from cmtmae_mm.runtime.console import warn

LABELME_KEYS = {"shapes", "imagePath"}
JSON_FILES_TRIED = 8


def read_labelme(folder: Path) -> Annotations:
    """Reads all the files below a folder. A photo without one is named and left out."""
    photos = [photo for photo in read_each(_json_files(folder), _read_photo_json) if photo]
    source_of: dict[Path, str] = {}
    for photo in photos:
        earlier = source_of.setdefault(photo.path.resolve(), photo.source)
        if earlier != photo.source:
            raise UserError(
                f"{earlier} and {photo.source} are both for {photo.path}. Correct one's imagePath."
            )
    images = [folder / name for name in walk(folder, Counter(), readable_suffixes())]
    unlabelled = [str(image) for image in images if image.resolve() not in source_of]
    if unlabelled:
        warn(f"Left out, for lack of a JSON file: {some(unlabelled)}.")
    return Annotations(photos, paints_edges=True)


def holds_labelme_files(folder: Path) -> bool:
    """Tells whether any of a few JSON files, spread over the folder, is LabelMe's."""
    files = _json_files(folder)
    stride = max(1, math.ceil(len(files) / JSON_FILES_TRIED))
    return any(LABELME_KEYS.intersection(json_keys(file) or ()) for file in files[::stride])


def _json_files(folder: Path) -> list[Path]:
    return [folder / name for name in walk(folder, Counter(), {".json"})]


def _read_photo_json(file: Path) -> AnnotatedPhoto | None:
    content = read_json_file(file)
    if not isinstance(content, dict) or "shapes" not in content:
        warn(f"Left out {file}, which is not LabelMe's.")
        return None
    where = str(file)
    try:
        size = parse_size(content.get("imageWidth"), content.get("imageHeight"), where)
        shapes = [_parse_shape(entry, size or (0, 0), where) for entry in content["shapes"]]
        path = _photo_path(file, content.get("imagePath") or "")
    except UserError:  # it is a ValueError, and has its message already
        raise
    except KeyError as error:
        raise UserError(f"{file} is not in LabelMe's format: a shape lacks {error}.") from None
    except (TypeError, AttributeError, ValueError, OSError) as error:
        raise UserError(f"{file} is not in LabelMe's format: {first_line(error)}.") from None
    return AnnotatedPhoto(path, where, shapes, size)


def _photo_path(file: Path, image_path: str) -> Path:
    """Finds a file's photo. A pair that was renamed or moved still has its old `imagePath`."""
    named = path_in(file.parent, image_path)
    namesake = file.with_suffix(named.suffix or ".jpg")
    if named.is_file() and namesake.is_file() and not namesake.samefile(named):
        raise UserError(
            f"{file} lies beside {namesake.name}, but names {image_path}. Correct its imagePath."
        )
    moved = file.parent / named.name
    return next((path for path in (named, namesake, moved) if path.is_file()), named)


def _parse_shape(entry: dict[str, Any], photo_size: tuple[float, float], where: str) -> Shape:
    name = class_name(entry["label"], where)
    kind = entry.get("shape_type") or "polygon"
    coordinates = []
    for x, y in entry["points"]:
        coordinates += [x, y]
    points = parse_numbers(coordinates, where)

    if kind == "rectangle":
        shape = Shape(name, enclosing_box(points))
    elif kind in ("oriented_rectangle", "rotation"):
        shape = Shape(name, enclosing_box(points), corners=points)
    elif kind == "polygon" and len(points) >= FEWEST_POLYGON_VALUES:
        shape = polygon_shape(name, [points])
    elif kind == "circle":  # its centre, and a point on its edge
        radius = math.dist(points[:2], points[2:])
        shape = ellipse_shape(name, points[0], points[1], radius, radius)
    elif kind == "mask":
        image = Image.open(io.BytesIO(base64.b64decode(entry["mask"])))
        patch = np.asarray(image.convert("L")) > 0
        shape = rle_shape(name, patch, left=int(points[0]), top=int(points[1]), size=photo_size)
    elif kind in ("line", "linestrip", "point", "polygon"):
        shape = Shape(name, enclosing_box(points), stroke=points)
    else:
        raise UserError(f"{where} has a shape of the kind `{kind}`, which is not read.")
    return shape._replace(ignored=name == IGNORE_LABEL, group=entry.get("group_id"))
