"""Text files that list images or shards, one on each line."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cmtmae_mm.data.sources.folders import SUFFIXES, is_image_file
from cmtmae_mm.data.tables import listed_root
from cmtmae_mm.data.text import path_in, read_lines
from cmtmae_mm.errors import UserError


def as_line(path: str) -> str:
    """The path as a list holds it: a JSON string if a plain line would be read as another path."""
    is_plain = path.isprintable() and "\\" not in path and path == path.strip(" \"'")
    return path if is_plain else json.dumps(path)


def listed_files(listing: Path) -> list[Path]:
    """The images and shards that a text file names. A label after a path is left aside."""
    lines, files = read_lines(listing), []
    first_line = next((line for line in lines.values() if not line.startswith("#")), "")
    folder = _folder_of(listing, first_line)
    for number, line in lines.items():
        file = _file_in(folder, line)
        if file is not None:
            files.append(file)
        elif not line.startswith("#"):
            named = _path_of(line, folder)
            raise UserError(
                f"Line {number} of {listing} names {named}, which is no image file or shard."
            )
    if not files:
        raise UserError(f"{listing} lists no images.")
    return files


def _folder_of(listing: Path, line: str) -> Path:
    """The folder that the paths start from, which may be a split's beside mmpretrain's meta/."""
    folders = (
        listing.parent,
        listed_root(listing, line),
        listed_root(listing, line.rpartition(" ")[0]),
    )
    return next((folder for folder in folders if _file_in(folder, line)), listing.parent)


def _file_in(folder: Path, line: str) -> Path | None:
    return next(filter(_is_image_or_shard, _meanings(line, folder)), None)


def _meanings(line: str, folder: Path) -> Iterator[Path]:
    """The paths that a line may stand for, the most literal first."""
    yield _path_of(line, folder)
    if line.startswith('"'):
        with suppress(ValueError):
            yield folder / json.loads(line)
    if os.path.splitext(line)[1].lower() not in SUFFIXES:  # a second image is no label
        for gap in reversed(list(re.finditer(r"\s+", line))):
            yield _path_of(line[: gap.start()], folder)


def _path_of(text: str, folder: Path) -> Path:
    written = os.fsdecode(text.strip("\"'").encode())  # the same bytes in any locale
    path = path_in(folder, written)
    if ".." in written and os.path.isfile(path):
        # `..` from a linked folder leads to the parent of the link's target.
        return path.parent.resolve() / path.name
    return path


def _is_image_or_shard(path: Path) -> bool:
    return os.path.isfile(path) and (path.suffix.lower() == ".tar" or is_image_file(path))
