"""Reads YOLO's text files, which lie in labels/ for images/, or beside the photos."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from cmtmae_mm.data.sources.folders import without_image_suffix
from cmtmae_mm.data.text_files import path_in, read_lines
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.samples import LeftOut, find_photos, is_left_out, read_each
from cmtmae_mm.labels.shapes import (
    FEWEST_POLYGON_VALUES,
    LARGEST_SHARE,
    AnnotatedPhoto,
    Annotations,
    Shape,
    parse_numbers,
    polygon_shape,
)
from cmtmae_mm.labels.yolo_metadata import ClassNames, find_class_names, yaml_splits
from cmtmae_mm.runtime.console import warn

FILES_SEARCHED_FOR_KEYPOINTS = 200
KEYPOINT_VISIBILITIES = (0, 1, 2)
KEYPOINT_REACH = 0.55  # from its box's centre, as a share of the box's size

LabelFiles = dict[Path, Path | None]  # each photo's text file, if it has one


def read_yolo(source: Path, left_out: LeftOut = None, split: str | None = None) -> Annotations:
    """Reads a folder, or a split of the data set that a YAML file describes."""
    root = Path(os.path.abspath(source))
    given_yaml = None
    folders_or_lists = [source]
    if source.is_file():
        given_yaml = root
        root = given_yaml.parent
        folders_or_lists = yaml_splits(source)[split or "train"]

    photos = [photo for path in folders_or_lists for photo in _photos_in(path)]
    label_files = _find_label_files(photos)
    label_folders = sorted({file.parent for file in label_files.values() if file})
    if not label_folders:
        raise UserError(
            f"{source} holds no boxes. Give a COCO JSON, a VOC root or split file, CVAT's XML, a "
            "folder of LabelMe's files, or a YOLO folder with images/ and labels/."
        )
    if all(path.is_dir() for path in folders_or_lists):  # a list may leave photos to other splits
        _warn_of_labels_without_photo(label_folders, label_files)

    label_files = {
        photo: file for photo, file in label_files.items() if not is_left_out(photo, left_out)
    }
    _check_label_files(label_files)

    # A labelling tool writes a list of names in each folder, and their orders may differ.
    names_by_folder = {
        folder: find_class_names(folder, root, given_yaml) for folder in label_folders
    }
    if not all(names_by_folder.values()):
        warn(f"No classes.txt or data.yaml names the classes of {source}, so they are numbers.")

    def read(photo: Path) -> AnnotatedPhoto:
        file = label_files[photo]
        if file is None:
            return AnnotatedPhoto(photo, str(source), shapes=[])
        shapes = [
            _parse_line(text, names_by_folder[file.parent], f"Line {line} of {file}")
            for line, text in read_lines(file).items()
        ]
        return AnnotatedPhoto(photo, str(file), shapes, in_shares=True)

    classes = tuple(name for names in names_by_folder.values() for name in names.values())
    return Annotations(read_each(label_files, read), classes)


def _parse_line(text: str, names: ClassNames, where: str) -> Shape:
    label, *values = parse_numbers(text.split(), where)
    is_box = len(values) == 4
    is_outline = len(values) >= FEWEST_POLYGON_VALUES and len(values) % 2 == 0
    is_class_number = label >= 0 and label.is_integer()
    if not is_class_number or not (is_box or is_outline):
        raise UserError(f"{where} is not a class number with a box or an outline: {text[:80]}.")
    if max(abs(value) for value in values) > LARGEST_SHARE:
        raise UserError(f"{where} is in pixels. YOLO's values are shares of the photo's sides.")
    if names and label not in names:
        raise UserError(f"{where} has class {label:g}; the named ones are 0 to {max(names)}.")

    name = names.get(int(label), f"{label:g}")
    if is_outline:
        return polygon_shape(name, [values])
    x, y, width, height = values
    return Shape(name, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def _photos_in(path: Path) -> list[Path]:
    """Returns the photos in a folder, or those that a text file lists."""
    if path.is_dir():
        files = find_photos(path / "images" if (path / "images").is_dir() else path)
        return [files.root / name for name in files]
    photos = []
    for line in read_lines(path).values():
        as_written = path_in(path.parent, line)
        as_cvat_means = path_in(path.parent, line.removeprefix("data/"))
        is_from_cvat = not as_written.exists() and as_cvat_means.exists()
        photos.append(as_cvat_means if is_from_cvat else as_written)
    return photos


def _find_label_files(photos: list[Path]) -> LabelFiles:
    """Looks for each photo's file with labels/ in place of its last images/, and then beside it."""
    text_files_in = cache(_text_files_by_stem)
    label_files: LabelFiles = {}
    for photo in photos:
        folder = os.path.abspath(photo.parent)
        stem = without_image_suffix(photo.name)
        above, images, below = f"{folder}/".rpartition("/images/")
        in_labels = text_files_in(Path(f"{above}/labels/{below}")).get(stem) if images else None
        label_files[photo] = in_labels or text_files_in(Path(folder)).get(stem)
    return label_files


def _text_files_by_stem(folder: Path) -> dict[str, Path]:
    return {file.stem: file for file in folder.glob("[!.]*.[tT][xX][tT]")}


def _warn_of_labels_without_photo(label_folders: list[Path], label_files: LabelFiles) -> None:
    text_files = {file for folder in label_folders for file in _text_files_by_stem(folder).values()}
    unused = text_files.difference(label_files.values())
    orphans = [str(file) for file in unused if file.name.lower() != "classes.txt"]
    if orphans:
        warn(f"Left out, for lack of a photo: {some(orphans)}.")


def _check_label_files(label_files: LabelFiles) -> None:
    unlabelled = [str(photo) for photo, file in label_files.items() if file is None]
    if unlabelled:
        warn(f"Taken to show no object, for lack of a text file: {some(unlabelled)}.")

    photo_of: dict[Path, Path] = {}
    for photo, file in label_files.items():
        if file and photo_of.setdefault(file, photo) != photo:
            raise UserError(
                f"{photo_of[file]} and {photo} would share {file}. Remove one, or --exclude it."
            )

    files = list(photo_of)[:FILES_SEARCHED_FOR_KEYPOINTS]
    if _hold_keypoints(files):
        raise UserError(
            f"The rows of {files[0]} and the others are boxes with keypoints. Export the labels "
            "as boxes or outlines."
        )


def _hold_keypoints(files: list[Path]) -> bool:
    """Tells boxes with keypoints from outlines by their values, since no YAML file may say so."""
    rows = []  # without their class numbers
    for file in files:
        for line, text in read_lines(file).items():
            rows.append(parse_numbers(text.split(), f"Line {line} of {file}")[1:])
    if len({len(row) for row in rows}) != 1:
        return False
    boxes, rest = np.split(np.array(rows), [4], axis=1)
    count = rest.shape[1]
    if count < 2:
        return False
    if count % 3 == 0 and np.isin(rest[:, 2::3], KEYPOINT_VISIBILITIES).all():
        return True
    if count % 2 or len(rows) < 2:
        return False
    return _are_keypoints_of(boxes, points=rest.reshape(len(rows), -1, 2))


def _are_keypoints_of(boxes: np.ndarray, points: np.ndarray) -> bool:
    """Tells whether each row's points belong in its box, and the box is no start of an outline."""
    centres = boxes[:, None, :2]
    sizes = boxes[:, None, 2:]
    is_inside = (abs(points - centres) <= KEYPOINT_REACH * sizes).all(axis=2)
    is_absent = ~points.any(axis=2)  # written as 0, 0
    if not (is_inside | is_absent).all():
        return False
    # In an outline, the "centre" would be a corner at the edge, and the "size" the next corner.
    size_lies_apart = (abs(sizes - centres) > sizes / 2).any(axis=(1, 2))
    has_points_on_both_sides = (points < centres).any(axis=1) & (points > centres).any(axis=1)
    centre_lies_amid = np.all(has_points_on_both_sides, axis=1)
    return bool((size_lies_apart | centre_lies_amid).mean() > 0.5)
