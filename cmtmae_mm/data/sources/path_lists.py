"""Reads a text file that lists images or shards, one on each line."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cmtmae_mm.data.sources.folders import (
    SUFFIXES,
    is_image_file,
)
from cmtmae_mm.data.sources.shards import is_shard_name
from cmtmae_mm.data.text_files import listed_root, read_lines
from cmtmae_mm.errors import UserError


def listed_files(path_list: Path) -> list[Path]:
    """Returns the images and shards that the list names. A label after a path is left aside."""
    lines = read_lines(path_list)
    first_line = next((line for line in lines.values() if not line.startswith("#")), "")
    folder = _base_folder(path_list, first_line)
    files = []
    for number, line in lines.items():
        file = _file_named_by(line, folder)
        if file is not None:
            files.append(file)
        elif not line.startswith("#"):
            path = _plain_path(line, folder)
            raise UserError(
                f"Line {number} of {path_list} names {path}, which is no image file or shard."
            )
    if not files:
        raise UserError(f"{path_list} lists no images.")
    return files


def _base_folder(path_list: Path, first_line: str) -> Path:
    """Returns the folder that the paths start from, which may lie beside mmpretrain's meta/."""
    without_label, _, _ = first_line.rpartition(" ")
    candidates = (
        path_list.parent,
        listed_root(path_list, first_line),
        listed_root(path_list, without_label),
    )
    for folder in candidates:
        if _file_named_by(first_line, folder):
            return folder
    return path_list.parent


def _file_named_by(line: str, folder: Path) -> Path | None:
    for path in _possible_paths(line, folder):
        if os.path.isfile(path) and (is_shard_name(path.name) or is_image_file(path)):
            return path
    return None


def _possible_paths(line: str, folder: Path) -> Iterator[Path]:
    """Yields the paths that a line may stand for, the most exact first."""
    if line.startswith('"'):  # it may be a JSON string, as `as_line` writes an unusual name
        with suppress(ValueError):
            yield _joined(folder, json.loads(line))
    yield _plain_path(line, folder)
    ends_in_an_image = os.path.splitext(line)[1].lower() in SUFFIXES
    if not ends_in_an_image:  # so it may end in a label
        spaces = list(re.finditer(r"\s+", line))
        for space in reversed(spaces):
            yield _plain_path(line[: space.start()], folder)


def _plain_path(text: str, folder: Path) -> Path:
    """Returns a path as people write one: perhaps in quotes, or with the backslashes of Windows."""
    written = os.fsdecode(text.strip("\"'").encode())  # the same bytes in any locale
    return _joined(folder, written.replace("\\", "/"))


def _joined(folder: Path, name: str) -> Path:
    path = folder / name
    if ".." in name and os.path.isfile(path):
        # `..` from a linked folder leads to the parent of the link's target.
        return path.parent.resolve() / path.name
    return path


def as_line(path: str) -> str:
    """Returns a path as a line of a list: a JSON string, if the plain line would be misread."""
    is_plain = path.isprintable() and "\\" not in path and path == path.strip(" \"'")
    return path if is_plain else json.dumps(path)
