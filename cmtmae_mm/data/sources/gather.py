"""IMAGES: folders, files, lists of paths and tar shards, as one source."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from cmtmae_mm.data.sources.excluded import Excluded
from cmtmae_mm.data.sources.files import NO_SPAN, ImageFiles, Span
from cmtmae_mm.data.sources.folders import SUFFIXES, check_found, is_hidden, readable_suffixes, walk
from cmtmae_mm.data.sources.shards import members
from cmtmae_mm.data.text import path_in, read_lines
from cmtmae_mm.errors import UserError

Images = str | Path | Sequence[str | Path]
COMPRESSED = (".gz", ".tgz", ".zip", ".bz2", ".xz", ".zst")


def as_paths(images: Images) -> list[Path]:
    several = [images] if isinstance(images, str | Path) else images
    if not several:
        raise UserError("Give at least one folder, image, list of paths or shard.")
    return [Path(each).expanduser() for each in several]


def gather(images: Images, exclude: Sequence[str] | None = None) -> ImageFiles:
    """In the order given, and each image once. Names are relative to the folder that has all."""
    given = as_paths(images)
    places = [place for path in given for place in _places(path)]
    bases = {path if path.is_dir() else path.parent for path in given}
    bases |= {place.parent for place in places if place not in bases}
    root = bases.pop() if len(bases) == 1 else Path(os.path.commonpath(map(os.path.abspath, bases)))
    files, excluded = ImageFiles(root), Excluded(exclude or (), root)
    overlap = len(places) > 1 and any(path.is_dir() for path in given)
    seen: set[str] = set()
    for place in dict.fromkeys(os.path.relpath(place, root) for place in places):
        for name, span in _images_in(place, files):
            if excluded(name):
                files.passed_over["excluded"] += 1
            elif name not in seen:
                files.append(name, span)
                seen.update([name] * (overlap and span == NO_SPAN))
    excluded.warn_of_unused()
    return check_found(files)


def in_folder_order(files: ImageFiles) -> ImageFiles:
    """As if they lay in one folder tree, so that the form of a source does not change a run."""

    def key(index: int) -> str:
        cut = files.span(index)[0]
        folder, _, name = files[index][cut + bool(cut) :].rpartition("/")
        return folder.replace("/", "\1") + "\0" + name

    if all(first < second for first, second in pairwise(map(key, range(len(files))))):
        return files
    keys = list(map(key, range(len(files))))
    order = sorted(range(len(files)), key=keys.__getitem__)
    repeats = any(keys[first] == keys[second] for first, second in pairwise(order))
    del keys
    return files if repeats else files.taken(order)  # each shard may count from zero


def _places(path: Path) -> list[Path]:
    """A list stands for its lines."""
    if not path.exists():
        raise UserError(
            f"There is no folder or file {path}. Give the folder that holds the images."
        )
    if path.is_dir() or path.suffix.lower() in (*SUFFIXES, ".tar"):
        return [path]
    if path.suffix.lower() in COMPRESSED:
        raise UserError(f"{path} is compressed, and cannot be read in place. Unpack it.")
    places = []
    for number, line in read_lines(path).items():
        place = path_in(path.parent, line.strip("\"'"))
        if place.suffix.lower() in (*SUFFIXES, ".tar") and place.is_file():
            places.append(place)
        elif not line.startswith("#"):
            raise UserError(
                f"Line {number} of {path} names {place}, which is no image file or shard."
            )
    return places


def _images_in(place: str, files: ImageFiles) -> Iterator[tuple[str, Span]]:
    path, prefix = files.root / place, "" if place == "." else f"{place}/"
    if path.is_dir():
        name = None
        for name in walk(path, files.passed_over, readable_suffixes()):
            yield prefix + name, NO_SPAN
        if name is None and files.passed_over.pop(".tar", 0):  # a folder of shards
            for shard in walk(path, Counter(), {".tar"}):
                yield from _images_in(prefix + shard, files)
    elif path.suffix.lower() == ".tar":
        suffixes = readable_suffixes()
        for name, offset, size in members(path):
            suffix = name[name.rfind(".") :].lower()
            if suffix in suffixes and not any(map(is_hidden, name.split("/"))):
                yield f"{prefix}{name.lstrip('/')}", (len(place), offset, size)
            else:
                files.passed_over["hidden" if suffix in suffixes else suffix] += 1
    else:
        yield place, NO_SPAN
