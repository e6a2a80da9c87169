"""YOLO's text files, in labels/ for images/ or beside the photos."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from cmtmae_mm.data.labels.objects import Annotated, Annotations, Object, numbers, outlined
from cmtmae_mm.data.labels.samples import LeftOut, find_photos, read_each
from cmtmae_mm.data.labels.yolo_names import names_for
from cmtmae_mm.data.labels.yolo_yaml import yaml_splits
from cmtmae_mm.data.sources.folders import without_image_suffix
from cmtmae_mm.data.text import path_in, read_lines
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.log import warn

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
