"""The DAVIS folder layout."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cmtmae_mm.errors import UserError, first_line

VOID = 255  # in a mask: a pixel that was not annotated


class Video(NamedTuple):
    name: str
    frames: list[Path]
    masks: list[Path]  # the annotation of each frame


def list_videos(root: Path, split: str) -> list[Video]:
    listing = root / "ImageSets" / "2017" / f"{split}.txt"
    if not listing.is_file():
        raise UserError(
            f"There is no {listing}. DAVIS_ROOT holds ImageSets, JPEGImages and Annotations."
        )
    lines = listing.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    names = dict.fromkeys(line.strip() for line in lines if line.strip())  # each only once
    if not names:
        raise UserError(f"{listing} names no video.")
    return [_find_video(root, name, listing) for name in names]


def _find_video(root: Path, name: str, listing: Path) -> Video:
    frame_folder = root / "JPEGImages/480p" / name
    mask_folder = root / "Annotations/480p" / name
    is_plain_name = Path(name).name == name
    stems = _frame_stems(frame_folder, mask_folder) if is_plain_name else []
    if not stems:
        raise UserError(
            f"{listing} names the video {name!r}, but {frame_folder.parent} has no such folder."
        )
    frames = [frame_folder / f"{stem}.jpg" for stem in stems]
    masks = [mask_folder / f"{stem}.png" for stem in stems]
    for path in frames + masks:
        if not path.is_file():
            raise UserError(f"{path} is missing. Every frame needs an image and an annotation.")
    return Video(name, frames, masks)


def _frame_stems(frame_folder: Path, mask_folder: Path) -> list[str]:
    """Names the frames that the video should have. A gap in the numbers is one of them too."""
    files = [*frame_folder.glob("[!.]*.jpg"), *mask_folder.glob("[!.]*.png")]
    stems = sorted({file.stem for file in files})
    if not stems or not all(stem.isdecimal() for stem in stems):
        return stems
    digits = len(stems[0])
    return [str(number).zfill(digits) for number in range(int(stems[0]), int(stems[-1]) + 1)]


def first_mask(video: Video, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Reads the one annotation that a method is given."""
    mask = read_object_mask(video.masks[0], shape)
    if not mask.any():
        raise UserError(f"{video.masks[0]} marks no object. Number them from 1; 255 is void.")
    return mask


def read_object_mask(
    path: Path, shape: tuple[int, ...] | None = None, objects: int = VOID
) -> np.ndarray:
    """Returns each pixel's object number, with void as background.

    Args:
        shape: The height and width that the mask must have.
        objects: The highest number that it may have.
    """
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
