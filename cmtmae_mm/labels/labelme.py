"""LabelMe's JSON files, one for each photo."""

import base64
import io
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cmtmae_mm.data.sources.folders import readable_suffixes, walk
from cmtmae_mm.data.text_files import path_in, read_json_file
from cmtmae_mm.errors import UserError, first_line, some
from cmtmae_mm.labels.objects import (
    Annotated,
    Annotations,
    Object,
    ellipse,
    enclosing,
    numbers,
    outlined,
    painted,
)
from cmtmae_mm.labels.samples import class_name, read_each
from cmtmae_mm.runtime.console import warn

IGNORED_LABEL, BACKGROUND_LABEL = "__ignore__", "_background_"
FILES_TRIED = 8


def labelme_files(folder: Path) -> list[Path]:
    """Empty if the folder's JSON files are of another kind."""
    files = [folder / name for name in walk(folder, Counter(), {".json"})]
    starts = (_start_of(file) for file in files[:: math.ceil(len(files) / FILES_TRIED) or 1])
    return files if any(re.search(rb'"(shapes|imagePath)"\s*:', start) for start in starts) else []


def read_labelme(folder: Path) -> Annotations:
    photos = [folder / name for name in walk(folder, Counter(), readable_suffixes())]
    annotated = list(filter(None, read_each(labelme_files(folder), _read)))
    owners: dict[Path, str] = {}
    for photo, source, *_ in annotated:
        if (other := owners.setdefault(photo.resolve(), source)) != source:
            raise UserError(f"{other} and {source} are both for {photo}. Correct one's imagePath.")
    if unlabelled := [str(photo) for photo in photos if photo.resolve() not in owners]:
        warn(f"Left out, for lack of a JSON file: {some(unlabelled)}.")
    return Annotations(annotated, paints_edges=True)


def _start_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(2**16).replace(b"\0", b"")  # of UTF-16 too


def _read(file: Path) -> Annotated | None:
    content = read_json_file(file)
    if not isinstance(content, dict) or "shapes" not in content:
        warn(f"Left out {file}, which is not LabelMe's.")
        return None
    try:
        width, height = numbers(
            [content.get(k) or 0 for k in ("imageWidth", "imageHeight")], str(file)
        )
        objects = [_object(shape, (width, height), str(file)) for shape in content["shapes"]]
        photo = _photo(file, content.get("imagePath") or "")
    except UserError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, OSError) as error:
        cause = f"a shape lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{file} is not in LabelMe's format: {cause}.") from None
    return Annotated(photo, str(file), objects, (width, height) if width and height else None)


def _photo(file: Path, written: str) -> Path:
    """A pair that was renamed or moved still has its old path, and shares a name."""
    named = path_in(file.parent, written)
    own = file.with_suffix(named.suffix or ".jpg")
    if named.is_file() and own.is_file() and not own.samefile(named):
        raise UserError(
            f"{file} lies beside {own.name}, but names {written}. Correct its imagePath."
        )
    return next(filter(Path.is_file, (named, own, file.parent / named.name)), named)


def _object(shape: dict[str, Any], size: tuple[float, float], where: str) -> Object:
    name, kind = class_name(shape["label"], where), shape.get("shape_type") or "polygon"
    points = numbers([value for x, y in shape["points"] for value in (x, y)], where)
    if kind == "rectangle":
        found = Object(name, enclosing(points))
    elif kind in ("oriented_rectangle", "rotation"):
        found = Object(name, enclosing(points), corners=points)
    elif kind == "polygon" and len(points) >= 6:
        found = outlined(name, [points])
    elif kind == "circle":
        radius = math.dist(points[:2], points[2:])
        found = ellipse(name, points[0], points[1], radius, radius)
    elif kind == "mask":
        patch = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L"))
        found = painted(name, patch > 0, int(points[0]), int(points[1]), size)
    elif kind in ("line", "linestrip", "point", "polygon"):
        found = Object(name, enclosing(points), stroke=points)
    else:
        raise UserError(f"{where} has a shape of the kind `{kind}`, which is not read.")
    return found._replace(ignored=name == IGNORED_LABEL, group=shape.get("group_id"))
