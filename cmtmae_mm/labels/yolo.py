"""YOLO's text files, in labels/ for images/ or beside the photos."""

import os
from fnmatch import fnmatch
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml

from cmtmae_mm.data.sources.folders import without_image_suffix
from cmtmae_mm.data.text_files import path_in, read_json_file, read_lines
from cmtmae_mm.errors import UserError, first_line, some
from cmtmae_mm.labels.objects import Annotated, Annotations, Object, numbers, outlined
from cmtmae_mm.labels.samples import LeftOut, class_name, find_photos, read_each, split_name
from cmtmae_mm.runtime.console import warn

YAML_SUFFIXES = (".yaml", ".yml")


def yaml_names(file: Path) -> dict[int, str]:
    content = _content(file)
    try:
        if isinstance(names := content.get("names") or [], str):
            raise ValueError("`names` must be a list, such as [cat, dog]")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        numbered = {int(number): name for number, name in pairs}
        if numbered and int(content.get("nc") or len(numbered)) != len(numbered):
            raise ValueError(f"`nc` is {content['nc']}, and there are {len(numbered)} names")
    except (ValueError, TypeError) as error:
        raise UserError(f"The class names in {file} are unclear: {first_line(error)}.") from None
    if "kpt_shape" in content:
        raise UserError(f"{file} is for keypoints. Export the labels as boxes or outlines.")
    return numbered


def yaml_splits(file: Path, must_exist: bool = True) -> dict[str, list[Path]]:
    """The folders or lists of each split's photos.

    Exports name splits that they lack, so only that for training `must_exist`.
    """
    content, splits = _content(file), {}
    for key, entry in content.items():
        if (name := split_name(key)) and entry not in ("", "null", "~", []):
            written = entry if isinstance(entry, list) else [entry]
            places = [_located(file, str(content.get("path", "")), str(each)) for each in written]
            if all(places):
                splits[name] = list(filter(None, places))
            elif must_exist and name != "test":
                problem = f"{file} has `{key}: {entry}`, which is not found beside it"
                if name == "train" or any(places):
                    raise UserError(f"{problem}.")
                warn(f"{problem}. That split is left out.")
    if splits.get("val") == splits.get(
        "train"
    ):  # Ultralytics asks for a `val`, so people repeat it
        splits.pop("val", None)
    if must_exist and not splits:
        raise UserError(f"{file} has no `train`. Give the folder of the photos and their labels.")
    return splits


def describes(file: Path, folder: Path) -> bool:
    """Whether a YAML file above a folder may be about it, and not another set or program."""
    try:
        places = [place.resolve() for own in yaml_splits(file, False).values() for place in own]
        content = _content(file)
    except UserError:
        return False
    if "train" not in content:
        return "names" in content and "kpt_shape" not in content
    return any(
        place.is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(place)
        for place in places
    )


def _located(file: Path, root: str, entry: str) -> Path | None:
    """Roboflow writes `../train` for the `train` beside the file. `path` may be stale."""
    entry = entry.replace("\\", "/")
    roots = path_in(file.parent, root), file.parent
    places = [base / part for part in (entry.removeprefix("../"), entry) for base in roots]
    # Of another machine's path, the last folders may lie beside the file. They must keep the
    # split's name, or `train/images` and `val/images` would both end in one `images`.
    parts = PurePosixPath(root.replace("\\", "/"), entry).parts
    for start in range(1, len(parts)):
        tail = parts[start:]
        if ".." not in tail and (_names_a_split(tail) or not _names_a_split(parts)):
            places.append(file.parent.joinpath(*tail))
    return next(filter(os.path.exists, places), None)


def _names_a_split(parts: tuple[str, ...]) -> bool:
    return any(split_name(PurePosixPath(part).stem) for part in parts)


def _content(file: Path) -> dict[str, Any]:
    try:
        content = yaml.load(file.read_bytes(), yaml.BaseLoader)  # `no` and `1` stay text
    except yaml.YAMLError as error:
        raise UserError(f"{file} is no YAML: {first_line(error)}.") from None
    return content if isinstance(content, dict) else {}


NAME_LISTS = ("classes.txt", "*.names", "*.labels", "notes.json", "*.yaml", "*.yml")
Names = dict[int, str]


def names_for(place: Path, top: Path, described_by: Path | None) -> Names:
    """Of the labels in `place`. The lists from there up to `top`, which was given, must agree.

    The two folders above that count only where those have none, or by a `data.yaml`. Where a
    YAML file was given, it is the only one that counts.
    """
    below = takewhile(lambda each: not top.is_relative_to(each), [place, *place.parents])
    lists = _lists_in(_files_in([*below, top], described_by))
    for folder in top.parents[:2]:
        files = _files_in([folder], described_by)
        files = [
            f
            for f in files
            if f.suffix not in YAML_SUFFIXES or f.stem == "data" or describes(f, top)
        ]
        lists |= _lists_in([file for file in files if not lists or file.stem == "data"])
    if described_by:
        lists[described_by] = _names_in(described_by)
    named: dict[int, tuple[str, Path]] = {}
    for file, names in lists.items():
        for number, name in names.items():
            other, first = named.setdefault(number, (name, file))
            if other != name:
                raise UserError(
                    f"Class {number} is {other!r} in {first} and {name!r} in {file}.\n"
                    "Remove the one that is wrong. Of two YAML files, give one as the labels."
                )
    return {number: name for number, (name, _) in named.items()}


def _files_in(folders: list[Path], described_by: Path | None) -> list[Path]:
    files = [file for folder in folders for file in sorted(folder.glob("[!.]*"))]
    files = [f for f in files if any(fnmatch(f.name.lower(), kind) for kind in NAME_LISTS)]
    return [f for f in files if f.is_file() and not (described_by and f.suffix in YAML_SUFFIXES)]


def _lists_in(files: list[Path]) -> dict[Path, Names]:
    lists = {file: names for file in files if (names := _names_in(file))}
    # Label Studio's classes.txt has the order of its notes.json, but not the numbers.
    for notes in [file for file in lists if file.name == "notes.json"]:
        if [*lists.get(plain := notes.with_name("classes.txt"), {}).values()] == [
            *lists[notes].values()
        ]:
            del lists[plain]
    return lists


def _names_in(file: Path) -> Names:
    if file.suffix.lower() in YAML_SUFFIXES:
        names = yaml_names(file)
    elif file.suffix.lower() == ".json":
        content = read_json_file(file)
        try:
            names = {int(each["id"]): each["name"] for each in content["categories"]}
        except (KeyError, TypeError, ValueError):  # somebody's own notes
            names = {}
    else:
        names = dict(enumerate(read_lines(file).values()))
    return {number: class_name(name, file) for number, name in names.items()}


LARGEST_SHARE = 2  # a box may cross the edge, but more than this is pixels
ROWS_SEEN = 200  # in the search for keypoints


def read_yolo(source: Path, left_out: LeftOut = None, split: str | None = None) -> Annotations:
    """A folder, or a split of the data set that a YAML file describes."""
    described_by = Path(os.path.abspath(source)) if source.is_file() else None
    given = yaml_splits(source)[split or "train"] if described_by else [source]
    texts = cache(_texts_in)
    labels: dict[Path, Path | None] = {}
    for photo in (photo for place in given for photo in _photos_in(place)):
        here = os.path.abspath(photo.parent)
        before, found, after = f"{here}/".rpartition("/images/")
        apart = texts(Path(f"{before}/labels/{after}")) if found else {}
        stem = without_image_suffix(photo.name)
        labels[photo] = apart.get(stem) or texts(Path(here)).get(stem)
    places = {file.parent for file in labels.values() if file}
    if not places:
        raise UserError(
            f"{source} holds no boxes. Give a COCO JSON, a VOC root or split file, CVAT's XML, a "
            "folder of LabelMe's files, or a YOLO folder with images/ and labels/."
        )
    spare = {file for place in places for file in texts(place).values()} - {*labels.values()}
    orphans = [str(file) for file in spare if file.name.lower() != "classes.txt"]
    if orphans and all(map(Path.is_dir, given)):
        warn(f"Left out, for lack of a photo: {some(orphans)}.")
    labels = {photo: file for photo, file in labels.items() if not (left_out and left_out(photo))}
    if bare := [str(photo) for photo, file in labels.items() if not file]:
        warn(f"Taken to show no object, for lack of a text file: {some(bare)}.")
    _check_one_photo_each(labels)
    _check_no_keypoints([file for file in labels.values() if file])
    top = described_by.parent if described_by else Path(os.path.abspath(source))
    # A labelling tool writes a list in each folder, and their orders may differ.
    names = {place: names_for(place, top, described_by) for place in places}
    if not all(names.values()):
        warn(f"No classes.txt or data.yaml names the classes of {source}, so they are numbers.")

    def read(photo: Path) -> Annotated:
        if not (file := labels[photo]):
            return Annotated(photo, str(source), [])
        lines, own = read_lines(file).items(), names[file.parent]
        objects = [_object(text, f"Line {line} of {file}", own) for line, text in lines]
        return Annotated(photo, str(file), objects, in_shares=True)

    declared = tuple(name for own in names.values() for name in own.values())
    return Annotations(read_each(labels, read), declared)


def _photos_in(place: Path) -> list[Path]:
    if place.is_dir():
        files = find_photos(place / "images" if (place / "images").is_dir() else place)
        return [files.root / name for name in files]
    # CVAT's lists put `data/` before each path.
    lines = read_lines(place).values()
    choices = (
        [path_in(place.parent, t) for t in (line, line.removeprefix("data/"))] for line in lines
    )
    return [next(filter(Path.exists, paths), paths[0]) for paths in choices]


def _texts_in(folder: Path) -> dict[str, Path]:
    return {file.stem: file for file in folder.glob("[!.]*.[tT][xX][tT]")}


def _check_one_photo_each(labels: dict[Path, Path | None]) -> None:
    owners: dict[Path, Path] = {}
    for photo, file in labels.items():
        if file and owners.setdefault(file, photo) != photo:
            raise UserError(
                f"{owners[file]} and {photo} would share {file}. Remove one, or --exclude it."
            )


def _check_no_keypoints(files: list[Path]) -> None:
    """Without a YAML file, only their values tell a box with keypoints from an outline."""
    rows = [
        np.array(numbers(text.split(), f"Line {line} of {file}")[1:])
        for file in files[:ROWS_SEEN]
        for line, text in read_lines(file).items()
    ]
    if len({len(row) for row in rows}) != 1 or (count := len(rows[0]) - 4) < 2:
        return
    table = np.stack(rows)
    centres, sizes, rest = table[:, None, :2], table[:, None, 2:4], table[:, 4:]
    is_pose = count % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all()  # their visibility
    if not is_pose and count % 2 == 0 and len(rows) > 1:
        points = rest.reshape(len(rows), -1, 2)
        inside = (abs(points - centres) <= 0.55 * sizes).all(2) | ~points.any(2)
        # An outline's second corner would lie with the others, and its first at their edge.
        stray = (abs(sizes - centres) > sizes / 2).any((1, 2))
        amid = np.all((points < centres).any(1) & (points > centres).any(1), axis=1)
        is_pose = inside.all() and (stray | amid).mean() > 0.5
    if is_pose:
        raise UserError(
            f"The rows of {files[0]} and the others are boxes with keypoints. Export the labels "
            "as boxes or outlines."
        )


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
    return outlined(name, [values])
