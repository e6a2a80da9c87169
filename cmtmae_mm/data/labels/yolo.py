"""YOLO's text files, in labels/ for images/ or beside the photos."""

import os
from fnmatch import fnmatch
from functools import cache
from itertools import takewhile
from pathlib import Path

import yaml

from cmtmae_mm.data.labels.names import class_name
from cmtmae_mm.data.labels.objects import Annotated, Annotations, Object, numbers
from cmtmae_mm.data.labels.samples import find_photos, read_each
from cmtmae_mm.data.text import read_lines, read_text
from cmtmae_mm.errors import UserError, first_line, some
from cmtmae_mm.runtime.log import warn

NAME_LISTS = ("classes.txt", "*.names", "*.yaml", "*.yml")
LARGEST_SHARE = 2  # a box may cross the edge, but more than this is pixels


def read_yolo(folder: Path) -> Annotations:
    files = find_photos(folder / "images" if (folder / "images").is_dir() else folder)
    texts, names_in = cache(_texts_in), cache(_names_in)
    labels = {}
    for photo in (files.root / name for name in files):
        here = os.path.abspath(photo.parent)
        before, found, after = f"{here}/".rpartition("/images/")
        apart = texts(Path(f"{before}/labels/{after}")) if found else {}
        labels[photo] = apart.get(photo.stem) or texts(Path(here)).get(photo.stem)
    places = {file.parent for file in labels.values() if file}
    if not places:
        raise UserError(
            f"{folder} holds no boxes. Give a COCO JSON, a VOC root or split file, or a YOLO "
            "folder with images/ and labels/."
        )
    spare = {file for place in places for file in texts(place).values()} - {*labels.values()}
    if orphans := [str(file) for file in spare if file.name.lower() != "classes.txt"]:
        warn(f"Left out, for lack of a photo: {some(orphans)}.")
    if bare := [str(photo) for photo, file in labels.items() if not file]:
        warn(f"Taken to show no object, for lack of a text file: {some(bare)}.")
    top = Path(os.path.abspath(folder))
    # A labelling tool writes a list in each folder, and their orders may differ.
    names = {
        place: next(filter(None, map(names_in, _searched(place, top))), {}) for place in places
    }

    def read(photo: Path) -> Annotated:
        if not (file := labels[photo]):
            return Annotated(photo, str(folder), [])
        lines, own = read_lines(file).items(), names[file.parent]
        objects = [_object(text, f"Line {line} of {file}", own) for line, text in lines]
        return Annotated(photo, str(file), objects, in_shares=True)

    declared = tuple(name for own in names.values() for name in own.values())
    return Annotations(read_each(labels, read), declared)


def _texts_in(folder: Path) -> dict[str, Path]:
    return {file.stem: file for file in folder.glob("[!.]*.[tT][xX][tT]")}


def _searched(place: Path, top: Path) -> list[Path]:
    """From a folder of labels up to the one that was given, and the two above that."""
    below = takewhile(lambda each: not top.is_relative_to(each), [place, *place.parents])
    return [*below, top, *top.parents[:2]]


def _names_in(folder: Path) -> dict[int, str]:
    files = sorted(folder.glob("[!.]*"))
    for file in (f for kind in NAME_LISTS for f in files if fnmatch(f.name.lower(), kind)):
        is_list = file.suffix.lower() in (".txt", ".names")
        names = dict(enumerate(read_lines(file).values())) if is_list else _yaml_names(file)
        if names:
            return {number: class_name(name, file) for number, name in names.items()}
    return {}


def _yaml_names(file: Path) -> dict[int, str]:
    try:
        content = yaml.load(read_text(file), yaml.BaseLoader)  # `no` and `1` stay text
        content = content if isinstance(content, dict) else {}
        if isinstance(names := content.get("names") or [], str):
            raise ValueError("`names` must be a list, such as [cat, dog]")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        numbered = {int(number): name for number, name in pairs}
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"The class names in {file} are unclear: {first_line(error)}.") from None
    if "kpt_shape" in content:
        raise UserError(f"{file} is for keypoints. Export the labels as boxes or outlines.")
    return numbered


def _object(text: str, where: str, names: dict[int, str]) -> Object:
    label, *values = numbers(text.split(), where)
    if (len(values) != 4 and len(values) < 6) or len(values) % 2 or label % 1 or label < 0:
        raise UserError(f"{where} is not a class number with a box or an outline: {text[:80]}.")
    if max(map(abs, values)) > LARGEST_SHARE:
        raise UserError(f"{where} is in pixels. YOLO's values are shares of the photo's sides.")
    if names and label not in names:
        raise UserError(f"{where} has class {label:g}; the named ones are 0 to {max(names)}.")
    name = names.get(int(label), f"{label:g}")
    if len(values) == 4:
        x, y, width, height = values
        return Object(name, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    xs, ys = values[0::2], values[1::2]
    return Object(name, [min(xs), min(ys), max(xs), max(ys)], mask=[values])
