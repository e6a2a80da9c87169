"""The DAVIS folder layout."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cmtmae_mm.errors import UserError, first_line

VOID = 255


class Video(NamedTuple):
    name: str
    frames: list[Path]
    masks: list[Path]


def list_videos(root: Path, split: str) -> list[Video]:
    listing = root / "ImageSets" / "2017" / f"{split}.txt"
    if not listing.is_file():
        raise UserError(
            f"There is no {listing}. DAVIS_ROOT holds ImageSets, JPEGImages and Annotations."
        )
    lines = listing.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    if not (names := dict.fromkeys(filter(None, map(str.strip, lines)))):
        raise UserError(f"{listing} names no video.")
    return [_video(root, name, listing) for name in names]


def _video(root: Path, name: str, listing: Path) -> Video:
    frames, masks = root / "JPEGImages/480p" / name, root / "Annotations/480p" / name
    found = [*frames.glob("[!.]*.jpg"), *masks.glob("[!.]*.png")] if Path(name).name == name else []
    if not (stems := sorted({path.stem for path in found})):
        raise UserError(
            f"{listing} names the video {name!r}, but {frames.parent} has no such folder."
        )
    if all(stem.isdecimal() for stem in stems):  # a gap in the numbers is a missing frame too
        numbers = range(int(stems[0]), int(stems[-1]) + 1)
        stems = [str(number).zfill(len(stems[0])) for number in numbers]
    video = Video(name, [frames / f"{s}.jpg" for s in stems], [masks / f"{s}.png" for s in stems])
    for path in (*video.frames, *video.masks):
        if not path.is_file():
            raise UserError(f"{path} is missing. Every frame needs an image and an annotation.")
    return video


def read_mask(path: Path, shape: tuple[int, ...] | None = None, objects: int = VOID) -> np.ndarray:
    """Object numbers for each pixel, with void as background."""
    try:
        with Image.open(path) as image:
            mask = np.array(image)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or first_line(error)}.") from error
    if mask.ndim != 2:
        raise UserError(f"{path} is a colour image. Save masks as palette PNGs of object numbers.")
    if shape and mask.shape != shape:
        raise UserError(
            f"{path} is {mask.shape[1]}x{mask.shape[0]}, but its video is {shape[1]}x{shape[0]}."
        )
    mask = np.where(mask == VOID, 0, mask)
    if mask.max() > objects:
        raise UserError(f"{path} has object {mask.max()}, but the first frame has only {objects}.")
    return mask


def first_mask(video: Video, shape: tuple[int, ...] | None = None) -> np.ndarray:
    mask = read_mask(video.masks[0], shape)
    if not mask.any():
        raise UserError(f"{video.masks[0]} marks no object. Number them from 1; 255 is void.")
    return mask
