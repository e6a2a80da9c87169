"""Gathers a command's IMAGES without the segmentation masks that lie beside them."""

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

# A few files that are named as masks are opened, to see whether they are flat as masks are.
MASKS_OPENED = 8
MASK_PREVIEW_SIZE = 128, 128
LEAST_FLAT_SHARE = 0.7  # of the pixels that equal the one above


def gather_photos(images: Images, exclude: Sequence[str] | None = None) -> ImageFiles:
    """Returns the images without masks. If the user names each file by itself, all are taken."""
    files = gather(images, exclude)
    if all(is_image_file(path) for path in as_paths(images)):
        return files
    return without_masks(without_mask_folders(files))


def loose_paths(files: ImageFiles, what: str) -> list[Path]:
    """Returns each photo's path, and refuses shards. `what` names the command that needs paths."""
    if files.spans:
        raise UserError(f"{what} needs each photo as a file of its own. Unpack the tar shards.")
    return [files.path(index) for index in range(len(files))]


def without_mask_folders(files: ImageFiles) -> ImageFiles:
    """Leaves out the files in masks/ beside images/."""
    masks = in_mask_folders(files)
    if not masks:
        return files
    warn(
        f"Left out the {len(masks):,} files in masks/ beside images/. "
        "Name that folder alone to read them."
    )
    return _without(files, masks)


def in_mask_folders(files: ImageFiles) -> set[str]:
    """Returns the files in masks/ beside images/, as `finetune segment` takes them."""
    if b"masks/" not in files.packed_names:  # this spares a large set the search
        return set()
    return set(masks_beside_images(list(files)))


def without_masks(files: ImageFiles) -> ImageFiles:
    """Leaves out the files that are named as a photo's mask, if they look like masks too."""
    if not _may_hold_masks(files):
        return files
    masks = set(masks_among(files))
    if not masks:
        return files
    mask_files = files.taken(index for index, name in enumerate(files) if name in masks)
    if not _look_flat(mask_files.spread(MASKS_OPENED)):
        warn(
            f"{some(masks)} may be masks of the photos beside them. If so, add --exclude for them."
        )
        return files
    warn(f"Left out {len(masks):,} masks that lie beside their photos: {some(masks)}.")
    files.passed_over["masks"] = len(masks)
    return _without(files, masks)


def _may_hold_masks(files: ImageFiles) -> bool:
    """Looks at all the names at once, which spares a large set the search for pairs."""
    names = files.packed_names.lower()
    has_mask_word = any(f"{word}.".encode() in names for word in MASK_WORDS)
    mixes_png_with_others = names.count(b".png") not in (0, len(files))
    return has_mask_word or mixes_png_with_others


def _look_flat(files: ImageFiles) -> bool:
    try:
        previews = [read_whole(source, MASK_PREVIEW_SIZE) for source in files.sources()]
    except UserError:
        return False
    flat_shares = [(pixels[1:] == pixels[:-1]).float().mean() for pixels in previews]
    return float(np.mean(flat_shares)) > LEAST_FLAT_SHARE


def _without(files: ImageFiles, names: set[str]) -> ImageFiles:
    return files.taken(index for index, name in enumerate(files) if name not in names)
