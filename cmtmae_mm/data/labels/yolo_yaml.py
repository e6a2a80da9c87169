"""The YAML file that describes a YOLO data set."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from cmtmae_mm.data.labels.names import split_name
from cmtmae_mm.data.text import path_in
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.log import warn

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
