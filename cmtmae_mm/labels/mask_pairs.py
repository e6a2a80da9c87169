"""Which masks belong to which photo."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cmtmae_mm.data.decode import DamagedImage, measure, read_stored
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import SUFFIXES, walk, without_image_suffix
from cmtmae_mm.data.text_files import read_lines
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.samples import LeftOut, find_photos, read_each
from cmtmae_mm.runtime.console import warn

MASK_WORDS = ("mask", "label", "gt", "seg")
# A number follows the word where a photo has several masks.
MASK_ENDING = re.compile(rf"[_.-]({'|'.join(MASK_WORDS)})(?P<number>[_.-]?\d+)?$", re.IGNORECASE)
VOC_MASKS = ("SegmentationClassPNG", "SegmentationClass")  # older LabelMe has arrays in the second
VOC_LISTS = "ImageSets/Segmentation"
FLAT_SHARE, FEW_COLOURS = 0.7, 32
LAYOUTS = (
    "Give a folder with images/ and masks/, one with a.png or a_mask.png beside each a.jpg, or "
    "an export of LabelMe, CVAT, COCO or YOLO."
)


class Pair(NamedTuple):
    photo: Path
    masks: list[Path]


def find_pairs(source: Path, left_out: LeftOut = None) -> list[Pair]:
    """Each photo with its masks, in a folder or in a split file of a VOC root."""
    folder = root_of(source)
    photos, masks = _by_names(folder)
    groups: dict[str, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for photo, name in photos.items():
        groups[name][0].append(photo)
    names = set(photos.values())
    for mask, name in masks.items():
        groups[name if name in names else MASK_ENDING.sub("", name)][1].append(mask)
    if source != folder:
        groups = {name: groups[name] for name in _listed(source, groups)}
    elif _voc_masks(folder):
        # VOC's own set has masks for a part of its photos only.
        if bare := [str(own[0]) for own, own_masks in groups.values() if not own_masks]:
            warn(f"Left out, for lack of a mask: {some(bare)}.")
        groups = {name: group for name, group in groups.items() if group[1]}
    kept = [g for g in groups.values() if not (left_out and any(map(left_out, g[0] or g[1])))]
    if not kept:
        raise UserError(f"--exclude leaves no photo in {folder}.")
    return sorted(read_each(kept, lambda group: _pair(*group)))


def root_of(source: Path) -> Path:
    """The folder of a set of masks, which a VOC split file lies two folders below."""
    is_split_file = source.suffix == ".txt" and source.absolute().parent.parent.name == "ImageSets"
    return source.absolute().parents[2] if is_split_file else source


def has_mask_files(source: Path) -> bool:
    folder = root_of(source)
    if _voc_masks(folder):
        return True
    if not source.is_dir():
        return False
    if _apart(folder):
        return True
    names = list(walk(folder, Counter(), SUFFIXES))
    return bool(masks_among(names) or masks_beside_images(names))


def masks_among(names: Iterable[str]) -> list[str]:
    """Those that are named as another's mask: a.png, a_mask.png or a_mask_1.png beside a.jpg."""
    suffixes = defaultdict(list)
    for name in names:
        stem = without_image_suffix(name)
        suffixes[stem].append(name.removeprefix(stem))
    return [
        stem + suffix
        for stem, own in suffixes.items()
        for suffix in own
        if (suffix.lower() == ".png" and len(own) > 1)
        or (MASK_ENDING.search(stem) and MASK_ENDING.sub("", stem) in suffixes)
    ]


def masks_beside_images(names: Collection[str]) -> dict[str, str]:
    """The files in any masks/ beside an images/, each with its name in the latter."""
    parents = {parent for name in names for parent, _ in _around(name, "images")}
    return {
        name: f"{parent}images/{rest}"
        for name in names
        for parent, rest in _around(name, "masks")
        if parent in parents
    }


def _around(name: str, folder: str) -> Iterator[tuple[str, str]]:
    """What a path has before and after each folder of that name."""
    for match in re.finditer(f"(?<![^/]){folder}/", name):
        yield name[: match.start()], name[match.end() :]


def masks_in_class_folders(files: ImageFiles) -> set[str]:
    """The files that are both named and drawn as masks. A face with a mask is a photo."""
    names = list(files)
    named = {*masks_among(names), *masks_beside_images(names)}
    photos = {without_image_suffix(name): name for name in names if name not in named}
    masks = set()
    for name in named:
        namesake = photos.get(without_image_suffix(name))
        if _is_drawn_as_mask(files.root / name, files.root / namesake if namesake else None):
            masks.add(name)
    return masks


def _is_drawn_as_mask(path: Path, namesake: Path | None) -> bool:
    """An a.png beside an a.jpg may be any picture, so it must also fit and have few colours."""
    try:
        image = read_stored(path)
        if namesake and measure(namesake, decode=False)[:2] != image.size:
            return False
    except DamagedImage:
        return False
    if namesake and not image.convert("RGB").getcolors(FEW_COLOURS):
        return False
    values = np.atleast_3d(np.asarray(image))
    return len(values) > 1 and (values[1:] == values[:-1]).all(2).mean() > FLAT_SHARE


def _by_names(folder: Path) -> tuple[dict[Path, str], dict[Path, str]]:
    """The photos and the masks, each with the name that it shares with its partner."""
    roots = _apart(folder)
    if not roots and (voc_masks := _voc_masks(folder)):
        places = [folder / name for name in ("JPEGImages", "images") if (folder / name).is_dir()]
        if not places:
            raise UserError(f"{folder} has masks and no photos. Put those in its JPEGImages/.")
        roots = places[0], voc_masks
    if roots:
        photos, masks = (
            {root / n: without_image_suffix(n) for n in find_photos(root)} for root in roots
        )
        return photos, masks
    names = list(find_photos(folder))
    found = {name: name for name in masks_among(names)} | masks_beside_images(names)
    if not found:
        raise UserError(f"{folder} holds no masks. {LAYOUTS}")
    photos = {
        folder / name: without_image_suffix(name) for name in sorted(names) if name not in found
    }
    return photos, {folder / name: without_image_suffix(partner) for name, partner in found.items()}


def _apart(folder: Path) -> tuple[Path, Path] | None:
    """images/ and masks/ within it, or images/SPLIT itself with masks/SPLIT."""
    if (folder / "images").is_dir() and (folder / "masks").is_dir():
        return folder / "images", folder / "masks"
    masks = folder.parent.parent / "masks" / folder.name
    return (folder, masks) if folder.parent.name == "images" and masks.is_dir() else None


def _voc_masks(folder: Path) -> Path | None:
    places = (folder / name for name in VOC_MASKS)
    return next((place for place in places if any(place.glob("[!.]*"))), None)


def _listed(split_file: Path, known: Iterable[str]) -> list[str]:
    """VOC lists a split twice: for boxes, and for those of its photos that have masks."""
    for_masks = root_of(split_file) / VOC_LISTS / split_file.name
    file = for_masks if for_masks.is_file() else split_file
    names = [line.replace("\\", "/") for line in read_lines(file).values()]
    if absent := set(names).difference(known):
        raise UserError(f"{file} names {some(absent)}, which has no photo and no mask.")
    if not names:
        raise UserError(f"{file} names no photo.")
    return names


def _pair(photos: list[Path], masks: list[Path]) -> Pair:
    if not masks or not photos:
        raise UserError(f"{(photos or masks)[0]} has no {'mask' if photos else 'photo'}.")
    by_number: dict[int, list[Path]] = defaultdict(list)
    for mask in masks:
        by_number[_number_of(mask)].append(mask)
    for rivals in (photos, *by_number.values()):
        if len(rivals) > 1:
            raise UserError(f"{rivals[0]} and {rivals[1]} share one name. Keep one of them.")
    return Pair(photos[0], sorted(masks, key=_number_of))


def _number_of(mask: Path) -> int:
    """Its number among its photo's masks. One without a number comes first."""
    ending = MASK_ENDING.search(mask.stem)
    return int(ending["number"].lstrip("_.-")) if ending and ending["number"] else -1
