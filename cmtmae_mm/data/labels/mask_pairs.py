"""Which mask belongs to which photo."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath

from cmtmae_mm.data.labels.samples import LeftOut, find_photos, read_each
from cmtmae_mm.data.sources.folders import SUFFIXES, walk
from cmtmae_mm.errors import UserError

MASK_WORDS = ("mask", "label", "gt", "seg")
MASK_ENDING = re.compile(rf"[_.-]({'|'.join(MASK_WORDS)})$", re.IGNORECASE)
LAYOUTS = (
    "Give a folder with images/ and masks/, one with a.png or a_mask.png beside each a.jpg, or "
    "outlines from LabelMe, CVAT, COCO or YOLO."
)


def find_pairs(folder: Path, left_out: LeftOut = None) -> list[tuple[Path, Path]]:
    """Each photo with its mask."""
    if roots := _apart(folder):
        photos, masks = map(_paths, roots)
    else:
        names, roots = find_photos(folder), (folder, folder)
        masks = [folder / name for name in masks_among(names)]
        photos = sorted({folder / name for name in names} - set(masks))
        if not masks:
            raise UserError(f"{folder} holds no masks. {LAYOUTS}")
    stems = {_stem(photo.relative_to(roots[0])) for photo in photos}
    groups: dict[str, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for photo in photos:
        groups[_stem(photo.relative_to(roots[0]))][0].append(photo)
    for mask in masks:
        stem = _stem(mask.relative_to(roots[1]))
        groups[stem if stem in stems else MASK_ENDING.sub("", stem)][1].append(mask)
    kept = [g for g in groups.values() if not (left_out and any(map(left_out, g[0] or g[1])))]
    if not kept:
        raise UserError(f"--exclude leaves no photo in {folder}.")
    return sorted(read_each(kept, lambda group: _pair(*group)))


def has_mask_files(folder: Path) -> bool:
    return bool(_apart(folder) or masks_among(walk(folder, Counter(), SUFFIXES)))


def _apart(folder: Path) -> tuple[Path, Path] | None:
    """images/ and masks/ within it, or images/SPLIT itself with masks/SPLIT."""
    if (folder / "images").is_dir() and (folder / "masks").is_dir():
        return folder / "images", folder / "masks"
    masks = folder.parent.parent / "masks" / folder.name
    return (folder, masks) if folder.parent.name == "images" and masks.is_dir() else None


def masks_among(names: Iterable[str]) -> list[str]:
    """Those that are named as another's mask: a.png or a_mask.png beside a.jpg."""
    suffixes = defaultdict(list)
    for name in names:
        stem, _, suffix = name.rpartition(".")
        suffixes[stem].append(suffix)
    return [
        f"{stem}.{suffix}"
        for stem, own in suffixes.items()
        for suffix in own
        if (suffix.lower() == "png" and len(own) > 1)
        or (MASK_ENDING.search(stem) and MASK_ENDING.sub("", stem) in suffixes)
    ]


def _paths(folder: Path) -> list[Path]:
    return [folder / name for name in find_photos(folder)]


def _stem(name: PurePath) -> str:
    return str(name.with_suffix(""))


def _pair(photos: list[Path], masks: list[Path]) -> tuple[Path, Path]:
    if not masks or not photos:
        raise UserError(f"{(photos or masks)[0]} has no {'mask' if photos else 'photo'}.")
    for rivals in (photos, masks):
        if len(rivals) > 1:
            raise UserError(f"{rivals[0]} and {rivals[1]} share one name. Keep one of them.")
    return photos[0], masks[0]
