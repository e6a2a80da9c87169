"""The names of YOLO's class numbers, from all the files that give them."""

from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path

from cmtmae_mm.data.labels.names import class_name
from cmtmae_mm.data.labels.yolo_yaml import YAML_SUFFIXES, describes, yaml_names
from cmtmae_mm.data.text import read_json_file, read_lines
from cmtmae_mm.errors import UserError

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
