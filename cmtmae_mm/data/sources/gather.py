"""IMAGES: folders, files, lists of paths and tar shards, as one source."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import translate
from itertools import pairwise
from pathlib import Path

from cmtmae_mm.data.decode import Member
from cmtmae_mm.data.sources.files import NO_SPAN, ImageFiles, Span
from cmtmae_mm.data.sources.folders import (
    SUFFIXES,
    check_found,
    is_image_file,
    readable_suffixes,
    suffix_of,
    walk,
)
from cmtmae_mm.data.sources.shards import members
from cmtmae_mm.data.text_files import listed_root, path_in, read_lines
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import is_hidden


class Excluded:
    """A pattern matches any run of a name's folders and file, or is a path into the root."""

    def __init__(self, patterns: Sequence[str], root: Path) -> None:
        self.unused = [patterns] if isinstance(patterns, str) else list(patterns)
        self.root, self.rules = root, {}
        for pattern in self.unused:
            plain = os.path.expanduser(pattern).rstrip("/")
            below = os.path.relpath(plain, root) if "/" in plain else plain
            self.rules[pattern] = _rule(plain), _rule(below)

    def __call__(self, name: str) -> bool:
        if not self.rules:
            return False
        parts = name.split("/")
        paths = ["/".join(parts[: end + 1]) for end in range(len(parts))]
        runs = ["/".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)]
        matching = [
            pattern
            for pattern, (anywhere, from_root) in self.rules.items()
            if any(map(anywhere.match, runs)) or any(map(from_root.match, paths))
        ]
        self.unused = [pattern for pattern in self.unused if pattern not in matching]
        return bool(matching)

    def file(self, path: Path) -> bool:
        return self(os.path.relpath(path, self.root))

    def warn_of_unused(self) -> None:
        for pattern in self.unused:
            warn(f"--exclude {pattern} matches no image in {self.root}.")


def _rule(glob: str) -> re.Pattern[str]:
    """`**/` may stand for no folder at all."""
    return re.compile(f"{translate(glob)}|{translate(glob.replace('**/', ''))}")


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
