"""What the three formats of boxes are read into."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from cmtmae_mm.errors import UserError


class Object(NamedTuple):
    name: str
    box: list[float]  # left, top, right, bottom
    ignored: bool = False  # a crowd, or marked as difficult
    mask: Any = None  # COCO's polygons or run lengths


class Annotated(NamedTuple):
    photo: Path
    source: str  # names the label in a complaint
    objects: list[Object]
    size: tuple[float, float] | None = None  # the photo's, where the format records it
    in_shares: bool = False  # of the photo's sides, and not in pixels


class Annotations(NamedTuple):
    photos: list[Annotated]
    classes: tuple[str, ...] = ()  # those that are declared, whether or not they occur


def numbers(texts: Any, where: str) -> list[float]:
    try:
        values = [float(text) for text in texts]
    except (TypeError, ValueError):
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise UserError(f"{where} has {texts} where numbers belong.")
    return values
