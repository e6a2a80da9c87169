"""IMAGES: folders, files, lists of paths and tar shards, as one source."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from cmtmae_mm.data.decode import Member
from cmtmae_mm.data.sources.excluded import Excluded
from cmtmae_mm.data.sources.files import NO_SPAN, ImageFiles, Span
from cmtmae_mm.data.sources.folders import (
    SUFFIXES,
    check_found,
    is_hidden,
    readable_suffixes,
    suffix_of,
    walk,
)
from cmtmae_mm.data.sources.lists import listed_files
from cmtmae_mm.data.sources.shards import members
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn

Images = str | Path | Sequence[str | Path]
COMPRESSED = (".gz", ".tgz", ".zip", ".bz2", ".xz", ".zst")
UNREAD = (
    *(".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2", ".raw"),
    *(".psd", ".jp2", ".jxl", ".exr", ".svg", ".nii"),
)


def as_paths(images: Images) -> list[Path]:
    several = [images] if isinstance(images, str | os.PathLike) else images
    if not isinstance(several, Sequence) or not all(
        isinstance(p, str | os.PathLike) for p in several
    ):
        raise UserError("This takes paths. For arrays and PIL images, use `load_model` or `embed`.")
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
        for name in _files_in(place, files, excluded):
            if name not in seen:
                seen.update([name] * overlap)
                for image, span in _images_in(name, files, excluded):
                    files.append(image, span)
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
    if path.is_dir() or suffix_of(path) in (*SUFFIXES, ".tar"):
        return [path]
    if path.suffix.lower() in COMPRESSED:
        raise UserError(f"{path} is compressed, and cannot be read in place. Unpack it.")
    if path.suffix.lower() in UNREAD:
        raise UserError(
            f"{path} is in an image format that is not read. Convert it to TIFF or PNG."
        )
    return listed_files(path)


def _files_in(place: str, files: ImageFiles, excluded: Excluded) -> Iterator[str]:
    """The image files that are not excluded. A folder that has none stands for its shards."""
    path, prefix = files.root / place, "" if place == "." else f"{place}/"
    if not path.is_dir():
        suffix = suffix_of(path)
        if suffix in SUFFIXES and suffix not in readable_suffixes():
            files.passed_over[suffix] += 1
        elif _kept(place, files, excluded):
            yield place
        return
    others: Counter[str] = Counter()
    name, found = None, False
    for name in walk(path, others, readable_suffixes()):
        if _kept(prefix + name, files, excluded):
            found = True
            yield prefix + name
    if others[".tar"] and not found:
        del others[".tar"]
        shards = (prefix + shard for shard in walk(path, Counter(), {".tar"}))
        yield from (shard for shard in shards if _kept(shard, files, excluded))
    elif others[".tar"]:
        warn(f"{path} has image files, so its tar files are passed over. Name them to read them.")
    elif name is None and place != ".":
        warn(f"There are no images in {path}.")
    files.passed_over += others


def _images_in(file: str, files: ImageFiles, excluded: Excluded) -> Iterator[tuple[str, Span]]:
    if not file.lower().endswith(".tar"):
        yield file, NO_SPAN
        return
    shard, suffixes = files.root / file, readable_suffixes()
    for member, offset, size in members(shard):
        suffix = suffix_of(Member(shard, member, offset, size))
        name = f"{file}/{member.lstrip('/')}"
        if suffix not in suffixes:
            files.passed_over[suffix or "without a suffix"] += 1
        elif any(map(is_hidden, member.split("/"))):
            files.passed_over["hidden"] += 1
        elif _kept(name, files, excluded):
            yield name, (len(file), offset, size)


def _kept(name: str, files: ImageFiles, excluded: Excluded) -> bool:
    if left_out := excluded(name):
        files.passed_over["excluded"] += 1
    return not left_out
