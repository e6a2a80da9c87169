"""Reads the files that describe a YOLO data set: its splits in a YAML file, and its class names."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from cmtmae_mm.data.text_files import path_in, read_json_file, read_lines
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.labels.names import class_name, split_name
from cmtmae_mm.runtime.console import warn

YAML_SUFFIXES = (".yaml", ".yml")
YAML_NULLS = ("null", "~")
NAME_FILE = re.compile(r"classes\.txt|notes\.json|.*\.(names|labels|yaml|yml)", re.IGNORECASE)

ClassNames = dict[int, str]  # by class number


def yaml_splits(file: Path, must_exist: bool = True) -> dict[str, list[Path]]:
    """Returns the folders or lists of each split's photos.

    Exports name splits that they lack, so those are left out. With `must_exist`, it refuses a
    missing training split, and a validation split of which only a part is there.
    """
    content = _read_yaml(file)
    root = str(content.get("path", ""))
    splits = {}
    for key, entry in content.items():
        split = split_name(key)
        if not split or not entry or entry in YAML_NULLS:
            continue
        written_paths = entry if isinstance(entry, list) else [entry]
        located = [_locate(file, root, str(written)) for written in written_paths]
        paths = [path for path in located if path]
        if len(paths) == len(written_paths):
            splits[split] = paths
        elif must_exist and split != "test":
            problem = f"{file} has `{key}: {entry}`, which is not found beside it"
            if split == "train" or paths:
                raise UserError(f"{problem}.")
            warn(f"{problem}. That split is left out.")

    # Ultralytics asks for a `val`, so people repeat their `train`.
    if splits.get("val") == splits.get("train"):
        splits.pop("val", None)
    if must_exist and not splits:
        raise UserError(f"{file} has no `train`. Give the folder of the photos and their labels.")
    return splits


def _locate(file: Path, root: str, written: str) -> Path | None:
    """Finds what a split's entry names. `root` is the file's `path`, which may be stale."""
    written = written.replace("\\", "/")
    candidates = []
    # Roboflow writes `../train` for the `train` beside the file.
    for relative in (written.removeprefix("../"), written):
        candidates += [path_in(file.parent, root) / relative, file.parent / relative]

    # Of another machine's path, the last folders may lie beside the file. They must keep the
    # split's name, or `train/images` and `val/images` would both end in one `images`.
    parts = PurePosixPath(root.replace("\\", "/"), written).parts
    for start in range(1, len(parts)):
        tail = parts[start:]
        loses_the_split = _names_a_split(parts) and not _names_a_split(tail)
        if ".." not in tail and not loses_the_split:
            candidates.append(file.parent.joinpath(*tail))
    return next((path for path in candidates if os.path.exists(path)), None)


def _names_a_split(parts: tuple[str, ...]) -> bool:
    return any(split_name(PurePosixPath(part).stem) for part in parts)


def find_class_names(label_folder: Path, root: Path, given_yaml: Path | None) -> ClassNames:
    """Returns the class names for a folder of labels, on which all the files of names must agree.

    Args:
        root: The folder that the user gave, or that of `given_yaml`.
        given_yaml: The YAML file that the user gave. No other YAML file counts beside it.
    """
    names_by_file = _gather_names(label_folder, root, with_yaml=given_yaml is None)
    if given_yaml:
        names_by_file[given_yaml] = _read_names(given_yaml)

    merged: ClassNames = {}
    first_file: dict[int, Path] = {}
    for file, names in names_by_file.items():
        for number, name in names.items():
            first_file.setdefault(number, file)
            if merged.setdefault(number, name) != name:
                raise UserError(
                    f"Class {number} is {merged[number]!r} in {first_file[number]} and {name!r} "
                    f"in {file}.\n"
                    "Remove the one that is wrong. Of two YAML files, give one as the labels."
                )
    return merged


def _gather_names(label_folder: Path, root: Path, with_yaml: bool) -> dict[Path, ClassNames]:
    """Reads the files of names from a folder of labels up to the root.

    Those in the two folders above the root count only where there are none so far, except for a
    data.yaml, which always does.
    """
    files = []
    for folder in (label_folder, *label_folder.parents):
        if root.is_relative_to(folder):
            break
        files += _name_files(folder, with_yaml)
    files += _name_files(root, with_yaml)
    names_by_file = _read_name_files(files)

    for folder in root.parents[:2]:
        files = [file for file in _name_files(folder, with_yaml) if _may_describe(file, root)]
        if names_by_file:
            files = [file for file in files if file.stem == "data"]
        names_by_file |= _read_name_files(files)
    return names_by_file


def _name_files(folder: Path, with_yaml: bool) -> list[Path]:
    files = [file for file in folder.glob("[!.]*") if NAME_FILE.fullmatch(file.name)]
    if not with_yaml:
        files = [file for file in files if file.suffix not in YAML_SUFFIXES]
    return sorted(file for file in files if file.is_file())


def _may_describe(file: Path, root: Path) -> bool:
    """Tells whether a file above a data set may be about it, and not another set or program."""
    if file.suffix not in YAML_SUFFIXES or file.stem == "data":
        return True
    try:
        content = _read_yaml(file)
    except UserError:
        return False
    if "train" not in content:
        return "names" in content and "kpt_shape" not in content
    root = root.resolve()
    splits = yaml_splits(file, must_exist=False)
    paths = [path.resolve() for split in splits.values() for path in split]
    return any(path.is_relative_to(root) or root.is_relative_to(path) for path in paths)


def _read_name_files(files: list[Path]) -> dict[Path, ClassNames]:
    names_by_file = {file: _read_names(file) for file in files}
    # Label Studio's classes.txt has the order of its notes.json, but not the numbers.
    for notes in files:
        if notes.name == "notes.json":
            plain_list = notes.with_name("classes.txt")
            listed = names_by_file.get(plain_list, {})
            if list(listed.values()) == list(names_by_file[notes].values()):
                names_by_file.pop(plain_list, None)
    return {file: names for file, names in names_by_file.items() if names}


def _read_names(file: Path) -> ClassNames:
    suffix = file.suffix.lower()
    if suffix in YAML_SUFFIXES:
        names = _names_in_yaml(file)
    elif suffix == ".json":
        names = _names_in_notes(file)
    else:
        names = dict(enumerate(read_lines(file).values()))
    return {number: class_name(name, file) for number, name in names.items()}


def _names_in_yaml(file: Path) -> ClassNames:
    content = _read_yaml(file)
    written = content.get("names") or []
    try:
        if isinstance(written, str):
            raise ValueError("`names` must be a list, such as [cat, dog]")
        pairs = written.items() if isinstance(written, dict) else enumerate(written)
        names = {int(number): name for number, name in pairs}
        stated_count = content.get("nc")
        if names and stated_count and int(stated_count) != len(names):
            raise ValueError(f"`nc` is {stated_count}, and there are {len(names)} names")
    except (ValueError, TypeError) as error:
        raise UserError(f"The class names in {file} are unclear: {first_line(error)}.") from None
    if "kpt_shape" in content:
        raise UserError(f"{file} is for keypoints. Export the labels as boxes or outlines.")
    return names


def _names_in_notes(file: Path) -> ClassNames:
    """Returns the names in Label Studio's notes.json, and none from somebody's own notes."""
    content = read_json_file(file)
    try:
        return {int(category["id"]): category["name"] for category in content["categories"]}
    except (KeyError, TypeError, ValueError):
        return {}


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        content = yaml.load(file.read_bytes(), yaml.BaseLoader)  # `no` and `1` stay text
    except yaml.YAMLError as error:
        raise UserError(f"{file} is no YAML: {first_line(error)}.") from None
    return content if isinstance(content, dict) else {}
