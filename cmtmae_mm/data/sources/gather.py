"""Gathers a command's IMAGES, which are folders, files, lists of paths and tar shards."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import translate
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.decode import Member
from cmtmae_mm.data.sources.files import ImageFiles, Span
from cmtmae_mm.data.sources.folders import SUFFIXES, check_found, readable_suffixes, suffix_of, walk
from cmtmae_mm.data.sources.path_lists import listed_files
from cmtmae_mm.data.sources.shards import SHARD_SUFFIX, is_shard_name, members
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import is_hidden

Images = str | Path | Sequence[str | Path]

COMPRESSED_SUFFIXES = (".gz", ".tgz", ".zip", ".bz2", ".xz", ".zst")
CAMERA_RAW_SUFFIXES = (".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2", ".raw")
UNREAD_SUFFIXES = (*CAMERA_RAW_SUFFIXES, ".psd", ".jp2", ".jxl", ".exr", ".svg", ".nii")


def gather(images: Images, exclude: Sequence[str] | None = None) -> ImageFiles:
    """Returns each image once, in the order given, named from the folder that holds them all."""
    arguments = as_paths(images)
    places = []
    for argument in arguments:
        places += _places(argument)
    root = _common_root(arguments, places)
    gatherer = _Gatherer(root, Excluded(exclude or (), root))

    # Only a folder can hold what is also named otherwise, and remembering names takes memory.
    may_overlap = len(places) > 1 and any(argument.is_dir() for argument in arguments)
    added: set[str] = set()
    for place in dict.fromkeys(os.path.relpath(place, root) for place in places):
        for name in gatherer.files_at(place):
            if name not in added:
                gatherer.add(name)
            if may_overlap:
                added.add(name)
    gatherer.excluded.warn_of_unused()
    check_found(gatherer.files)
    return gatherer.files


def as_paths(images: Images) -> list[Path]:
    """Returns IMAGES as a list of paths, and refuses anything else."""
    paths = [images] if isinstance(images, str | os.PathLike) else images
    are_paths = isinstance(paths, Sequence) and all(
        isinstance(path, str | os.PathLike) for path in paths
    )
    if not are_paths:
        raise UserError("This takes paths. For arrays and PIL images, use `load_model` or `embed`.")
    if not paths:
        raise UserError("Give at least one folder, image, list of paths or shard.")
    return [Path(path).expanduser() for path in paths]


def _places(argument: Path) -> list[Path]:
    """Returns the folders, images and shards that an argument stands for."""
    if not argument.exists():
        raise UserError(
            f"There is no folder or file {argument}. Give the folder that holds the images."
        )
    if argument.is_dir():
        return [argument]
    suffix = suffix_of(argument)
    if suffix in SUFFIXES or suffix == SHARD_SUFFIX:
        return [argument]
    if suffix in COMPRESSED_SUFFIXES:
        raise UserError(f"{argument} is compressed, and cannot be read in place. Unpack it.")
    if suffix in UNREAD_SUFFIXES:
        raise UserError(
            f"{argument} is in an image format that is not read. Convert it to TIFF or PNG."
        )
    return listed_files(argument)


def _common_root(arguments: list[Path], places: list[Path]) -> Path:
    folders = {argument if argument.is_dir() else argument.parent for argument in arguments}
    folders |= {place.parent for place in places if place not in folders}
    if len(folders) == 1:
        return folders.pop()  # as the user wrote it
    return Path(os.path.commonpath([os.path.abspath(folder) for folder in folders]))


class _Gatherer:
    """Fills an `ImageFiles`, and counts what it passes over. Names are relative to the root."""

    def __init__(self, root: Path, excluded: "Excluded") -> None:
        self.files = ImageFiles(root)
        self.excluded = excluded
        self._suffixes = readable_suffixes()

    def files_at(self, place: str) -> Iterator[str]:
        """Yields the images and shards at a place that are readable and not excluded."""
        path = self.files.root / place
        if path.is_dir():
            yield from self._files_in_folder(place)
            return
        suffix = suffix_of(path)
        if suffix in SUFFIXES and suffix not in self._suffixes:
            self.files.passed_over[suffix] += 1
        elif self._keeps(place):
            yield place

    def add(self, name: str) -> None:
        """Adds an image, or those in a shard."""
        if not is_shard_name(name):
            self.files.append(name)
            return
        for member in members(self.files.root / name):
            self._add_member(name, member)

    def _files_in_folder(self, place: str) -> Iterator[str]:
        """Yields a folder's images, or its shards if it has no image to yield."""
        folder = self.files.root / place
        prefix = "" if place == "." else f"{place}/"
        others: Counter[str] = Counter()
        has_images = False
        has_kept_images = False
        for name in walk(folder, others, self._suffixes):
            has_images = True
            if self._keeps(prefix + name):
                has_kept_images = True
                yield prefix + name

        has_shards = others[SHARD_SUFFIX] > 0
        if has_shards and has_kept_images:
            warn(
                f"{folder} has image files, so its tar files are passed over. "
                "Name them to read them."
            )
        elif has_shards:
            del others[SHARD_SUFFIX]
            for name in walk(folder, Counter(), {SHARD_SUFFIX}):
                if self._keeps(prefix + name):
                    yield prefix + name
        elif not has_images and place != ".":
            warn(f"There are no images in {folder}.")
        self.files.passed_over += others

    def _add_member(self, shard_name: str, member: Member) -> None:
        suffix = suffix_of(member)
        name = f"{shard_name}/{member.name.lstrip('/')}"
        if suffix not in self._suffixes:
            self.files.passed_over[suffix or "without a suffix"] += 1
        elif any(map(is_hidden, member.name.split("/"))):
            self.files.passed_over["hidden"] += 1
        elif self._keeps(name):
            self.files.append(name, Span(len(shard_name), member.offset, member.size))

    def _keeps(self, name: str) -> bool:
        if self.excluded(name):
            self.files.passed_over["excluded"] += 1
            return False
        return True


class Excluded:
    """Tells which names the patterns of --exclude leave out.

    A pattern matches any run of a name's folders and file, or is a path that leads into the root.
    """

    def __init__(self, patterns: Sequence[str], root: Path) -> None:
        if isinstance(patterns, str):
            patterns = [patterns]
        self.root = root
        self._rules = {pattern: _Rule.of(pattern, root) for pattern in patterns}
        self._used: set[str] = set()

    def __call__(self, name: str) -> bool:
        """Whether a name, relative to the root, is left out."""
        if not self._rules:
            return False
        parts = name.split("/")
        runs_from_root = []
        all_runs = []
        for end in range(1, len(parts) + 1):
            runs = ["/".join(parts[start:end]) for start in range(end)]
            runs_from_root.append(runs[0])
            all_runs += runs

        is_excluded = False
        for pattern, rule in self._rules.items():
            matches_a_run = any(map(rule.anywhere.match, all_runs))
            if matches_a_run or any(map(rule.from_root.match, runs_from_root)):
                self._used.add(pattern)
                is_excluded = True
        return is_excluded

    def file(self, path: Path) -> bool:
        """Whether the file at this path is left out."""
        return self(os.path.relpath(path, self.root))

    def warn_of_unused(self) -> None:
        for pattern in self._rules:
            if pattern not in self._used:
                warn(f"--exclude {pattern} matches no image in {self.root}.")


class _Rule(NamedTuple):
    """The two meanings of a pattern."""

    anywhere: re.Pattern[str]
    from_root: re.Pattern[str]

    @classmethod
    def of(cls, pattern: str, root: Path) -> "_Rule":
        glob = os.path.expanduser(pattern).rstrip("/")
        relative_glob = os.path.relpath(glob, root) if "/" in glob else glob
        return cls(anywhere=_compile_glob(glob), from_root=_compile_glob(relative_glob))


def _compile_glob(glob: str) -> re.Pattern[str]:
    """Compiles a glob in which `**/` may also stand for no folder at all."""
    without_folders = glob.replace("**/", "")
    return re.compile(f"{translate(glob)}|{translate(without_folders)}")
