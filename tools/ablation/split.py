"""A split of the training set, so that tuning never sees the validation set."""

from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import UserError


class Folders(NamedTuple):
    pretrain: Path
    train: Path  # fits the probes
    val: Path  # scores them


def hold_out(labelled: Path, images: int, output: Path) -> Folders:
    """Folders of links: every other image is scored, and `images` of the rest pre-train."""
    files = find_images(labelled)
    train, val = (ImageFiles(labelled, list(files)[start::2]) for start in (0, 1))
    if not 0 < images <= len(train):
        raise UserError(f"--tune is {images}; half of {labelled} allows 1 to {len(train):,}.")
    folders = Folders(*(output / name for name in Folders._fields))
    for folder, part in zip(folders, (train.spread(images), train, val), strict=True):
        link(part, folder)
    return folders


def link(files: ImageFiles, folder: Path) -> Path:
    """Fills a folder with links to the files."""
    for name in files:
        if not (path := folder / name).is_symlink():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(files.root / name)
    return folder
