"""Finds mask files, and the photo that each belongs to.

A photo and its masks share a key, which is the photo's relative path without its suffix.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cmtmae_mm.data.decode import DamagedImage, measure, read_stored
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import SUFFIXES, walk, without_image_suffix
from cmtmae_mm.data.text_files import read_lines
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.samples import LeftOut, find_photos, is_left_out, read_each
from cmtmae_mm.labels.voc import VOC_PHOTO_FOLDERS, first_subfolder
from cmtmae_mm.runtime.console import warn

MASK_WORDS = ("mask", "label", "gt", "seg")
# A number follows the word where a photo has several masks.
MASK_ENDING = re.compile(rf"[_.-]({'|'.join(MASK_WORDS)})([_.-]?(?P<number>\d+))?$", re.IGNORECASE)
# Where `labelme2voc` makes both, the second holds arrays.
VOC_MASK_FOLDERS = ("SegmentationClassPNG", "SegmentationClass")
VOC_MASK_LISTS = "ImageSets/Segmentation"
MOST_MASK_COLOURS = 32
LEAST_FLAT_SHARE = 0.7  # of a mask's pixels equal the one above


class MaskPair(NamedTuple):
    photo: Path
    masks: list[Path]


class _Roots(NamedTuple):
    photos: Path
    masks: Path


@dataclass
class _Namesakes:
    """The files that share a key."""

    photos: list[Path] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)


def find_pairs(source: Path, left_out: LeftOut = None) -> list[MaskPair]:
    """Returns each photo with its masks, in a folder or in a split file of a VOC root."""
    folder = mask_set_root(source)
    by_key = _group_by_key(folder)
    groups = list(by_key.values())
    if source != folder:
        groups = [by_key[key] for key in _keys_in_split(source, by_key)]
    elif _voc_mask_folder(folder):  # VOC's own set has masks for only a part of its photos
        unlabelled = [str(group.photos[0]) for group in groups if not group.masks]
        if unlabelled:
            warn(f"Left out, for lack of a mask: {some(unlabelled)}.")
        groups = [group for group in groups if group.masks]

    groups = [
        group
        for group in groups
        if not any(is_left_out(file, left_out) for file in group.photos or group.masks)
    ]
    if not groups:
        raise UserError(f"--exclude leaves no photo in {folder}.")
    return sorted(read_each(groups, _as_pair))


def mask_set_root(source: Path) -> Path:
    """Returns the root above a VOC split file, ImageSets/TASK/SPLIT.txt, and else `source`."""
    image_sets = source.absolute().parent.parent
    if source.suffix == ".txt" and image_sets.name == "ImageSets":
        return image_sets.parent
    return source


def has_mask_files(source: Path) -> bool:
    folder = mask_set_root(source)
    if _voc_mask_folder(folder):
        return True
    if not source.is_dir():
        return False
    if _images_and_masks_folders(folder):
        return True
    names = list(walk(folder, Counter(), SUFFIXES))
    return bool(masks_among(names) or masks_beside_images(names))


def _group_by_key(folder: Path) -> dict[str, _Namesakes]:
    photo_keys, mask_stems = _photos_and_masks(folder)
    by_key: dict[str, _Namesakes] = defaultdict(_Namesakes)
    for photo, key in photo_keys.items():
        by_key[key].photos.append(photo)
    keys = set(by_key)
    for mask, stem in mask_stems.items():
        key = stem if stem in keys else MASK_ENDING.sub("", stem)
        by_key[key].masks.append(mask)
    return dict(by_key)


def _photos_and_masks(folder: Path) -> tuple[dict[Path, str], dict[Path, str]]:
    """Returns the photos with their keys, and the masks with theirs plus any ending."""
    roots = _images_and_masks_folders(folder) or _voc_folders(folder)
    if roots:
        return _stems_below(roots.photos), _stems_below(roots.masks)

    names = list(find_photos(folder))
    # Each mask's name, as it would be if it lay beside its photo.
    mask_names = {name: name for name in masks_among(names)} | masks_beside_images(names)
    if not mask_names:
        raise UserError(
            f"{folder} holds no masks. Give a folder with images/ and masks/, one with a.png or "
            "a_mask.png beside each a.jpg, or an export of LabelMe, CVAT, COCO or YOLO."
        )
    photo_names = sorted(name for name in names if name not in mask_names)
    photos = {folder / name: without_image_suffix(name) for name in photo_names}
    masks = {folder / name: without_image_suffix(beside) for name, beside in mask_names.items()}
    return photos, masks


def _stems_below(root: Path) -> dict[Path, str]:
    return {root / name: without_image_suffix(name) for name in find_photos(root)}


def _images_and_masks_folders(folder: Path) -> _Roots | None:
    """Returns images/ and masks/ within a folder, or masks/SPLIT if the folder is images/SPLIT."""
    if (folder / "images").is_dir() and (folder / "masks").is_dir():
        return _Roots(photos=folder / "images", masks=folder / "masks")
    split_masks = folder.parent.parent / "masks" / folder.name
    if folder.parent.name == "images" and split_masks.is_dir():
        return _Roots(photos=folder, masks=split_masks)
    return None


def _voc_folders(root: Path) -> _Roots | None:
    masks = _voc_mask_folder(root)
    if not masks:
        return None
    photos = first_subfolder(root, VOC_PHOTO_FOLDERS)
    if not photos:
        raise UserError(f"{root} has masks and no photos. Put those in its JPEGImages/.")
    return _Roots(photos, masks)


def _voc_mask_folder(root: Path) -> Path | None:
    folders = [root / name for name in VOC_MASK_FOLDERS]
    return next((folder for folder in folders if any(folder.glob("[!.]*"))), None)


def _keys_in_split(split_file: Path, all_keys: Iterable[str]) -> list[str]:
    # VOC lists a split twice: for boxes, and for those of its photos that have masks.
    for_masks = mask_set_root(split_file) / VOC_MASK_LISTS / split_file.name
    file = for_masks if for_masks.is_file() else split_file
    keys = dict.fromkeys(line.replace("\\", "/") for line in read_lines(file).values())
    if not keys:
        raise UserError(f"{file} names no photo.")
    absent = set(keys).difference(all_keys)
    if absent:
        raise UserError(f"{file} names {some(absent)}, which has no photo and no mask.")
    return list(keys)


def _as_pair(group: _Namesakes) -> MaskPair:
    if not group.masks:
        raise UserError(f"{group.photos[0]} has no mask.")
    if not group.photos:
        raise UserError(f"{group.masks[0]} has no photo.")
    masks_by_number = defaultdict(list)
    for mask in group.masks:
        masks_by_number[_mask_number(mask)].append(mask)
    for rivals in (group.photos, *masks_by_number.values()):
        if len(rivals) > 1:
            raise UserError(f"{rivals[0]} and {rivals[1]} share one name. Keep one of them.")
    return MaskPair(group.photos[0], sorted(group.masks, key=_mask_number))


def _mask_number(mask: Path) -> int:
    """Returns a mask's number among those of its photo. One without a number comes first."""
    ending = MASK_ENDING.search(mask.stem)
    return int(ending["number"]) if ending and ending["number"] else -1


def masks_among(names: Iterable[str]) -> list[str]:
    """Returns the names of others' masks: a.png, a_mask.png or a_mask_1.png beside a.jpg."""
    names_by_stem = defaultdict(list)
    for name in names:
        names_by_stem[without_image_suffix(name)].append(name)
    masks = []
    for stem, namesakes in names_by_stem.items():
        if MASK_ENDING.search(stem) and MASK_ENDING.sub("", stem) in names_by_stem:
            masks += namesakes
        elif len(namesakes) > 1:
            masks += [name for name in namesakes if name.removeprefix(stem).lower() == ".png"]
    return masks


def masks_beside_images(names: Collection[str]) -> dict[str, str]:
    """Returns the files in any masks/ beside an images/, each with its name in the latter."""
    parents_of_images = {parent for name in names for parent, _ in _around_folder(name, "images")}
    masks = {}
    for name in names:
        for parent, rest in _around_folder(name, "masks"):
            if parent in parents_of_images:
                masks[name] = f"{parent}images/{rest}"
    return masks


def _around_folder(path: str, folder: str) -> Iterator[tuple[str, str]]:
    """Yields what a path has before and after each folder of that name."""
    for match in re.finditer(f"(?<![^/]){folder}/", path):
        yield path[: match.start()], path[match.end() :]


def masks_in_class_folders(files: ImageFiles) -> set[str]:
    """Returns the files that are both named and drawn as masks. A face with a mask is a photo."""
    names = list(files)
    candidates = {*masks_among(names), *masks_beside_images(names)}
    photo_by_stem = {
        without_image_suffix(name): files.root / name for name in names if name not in candidates
    }
    return {
        name
        for name in candidates
        if _is_drawn_as_mask(files.root / name, photo_by_stem.get(without_image_suffix(name)))
    }


def _is_drawn_as_mask(path: Path, namesake: Path | None) -> bool:
    """Tells whether an image is mostly flat.

    An a.png beside its `namesake` a.jpg may be any picture, so it must also have that photo's size
    and few colours.
    """
    try:
        image = read_stored(path)
        if namesake:
            width, height, _ = measure(namesake, decode=False)
            if image.size != (width, height):
                return False
    except DamagedImage:
        return False
    if namesake and not image.convert("RGB").getcolors(MOST_MASK_COLOURS):
        return False
    if image.height < 2:
        return False
    pixels = np.atleast_3d(np.asarray(image))
    equals_pixel_above = (pixels[1:] == pixels[:-1]).all(axis=2)
    return bool(equals_pixel_above.mean() > LEAST_FLAT_SHARE)
