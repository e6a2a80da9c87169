"""IMAGES without the masks that lie beside them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cmtmae_mm.data.decode import read_whole
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import is_image_file
from cmtmae_mm.data.sources.gather import Images, as_paths, gather
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.mask_pairs import MASK_WORDS, masks_among, masks_beside_images
from cmtmae_mm.runtime.console import warn

MASKS_OPENED, FLAT_SHARE = 8, 0.7


def gather_photos(images: Images, exclude: Sequence[str] | None = None) -> ImageFiles:
    """Where every file is named by itself, all are taken."""
    files = gather(images, exclude)
    named = all(map(is_image_file, as_paths(images)))
    return files if named else without_masks(without_mask_folders(files))


def in_mask_folders(files: ImageFiles) -> set[str]:
    """The files in masks/ beside images/, as `finetune segment` takes them."""
    if b"masks/" not in files.text:  # spares a large set the search
        return set()
    return set(masks_beside_images(list(files)))


def without_mask_folders(files: ImageFiles) -> ImageFiles:
    masks = in_mask_folders(files)
    if not masks:
        return files
    warn(
        f"Left out the {len(masks):,} files in masks/ beside images/. "
        "Name that folder alone to read them."
    )
    return files.taken(i for i, name in enumerate(files) if name not in masks)


def loose_paths(files: ImageFiles, what: str) -> list[Path]:
    """For what names each photo by its path."""
    if files.spans:
        raise UserError(f"{what} needs each photo as a file of its own. Unpack the tar shards.")
    return [files.path(index) for index in range(len(files))]


def without_masks(files: ImageFiles) -> ImageFiles:
    """Leaves out the files that are named as masks, if they look like masks too."""
    text = files.text.lower()
    named = any(f"{word}.".encode() in text for word in MASK_WORDS)
    if not named and text.count(b".png") in (0, len(files)):  # spares a large set the search
        return files
    if not (masks := set(masks_among(files))):
        return files
    found = files.taken(i for i, name in enumerate(files) if name in masks)
    if not _look_flat(found.spread(MASKS_OPENED)):
        warn(
            f"{some(masks)} may be masks of the photos beside them. If so, add --exclude for them."
        )
        return files
    warn(f"Left out {len(masks):,} masks that lie beside their photos: {some(masks)}.")
    files.passed_over["masks"] = len(masks)
    return files.taken(i for i, name in enumerate(files) if name not in masks)


def _look_flat(files: ImageFiles) -> bool:
    try:
        crops = [read_whole(source, (128, 128)) for source in files.sources()]
    except UserError:
        return False
    return float(np.mean([(crop[1:] == crop[:-1]).float().mean() for crop in crops])) > FLAT_SHARE
