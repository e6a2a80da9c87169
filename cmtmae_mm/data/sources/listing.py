"""A run's own list of images, so that its data stays the same while the folders change."""

import json
import os
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cmtmae_mm.data.decode import Member
from cmtmae_mm.data.ranges import files_for_training
from cmtmae_mm.data.sources.files import NO_SPAN, ImageFiles
from cmtmae_mm.data.sources.folders import BUILT_IN_SUFFIXES
from cmtmae_mm.data.sources.gather import Images, as_paths, gather
from cmtmae_mm.data.sources.photos import in_mask_folders, without_mask_folders, without_masks
from cmtmae_mm.data.sources.shards import checksum, is_shard_name, members
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.image_options import BY_TYPE, ImageOptions
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import atomic_write

LISTING_FILE = "images.npz"
SIMPLE_LISTING = "simple"  # in that file's place: every image by its suffix, with simple crops
NO_STAMP = -1  # that of a path which is gone


class Listing(NamedTuple):
    """A run's images, and what is needed to notice that they have changed."""

    files: ImageFiles
    request: list  # the sources and the options that made it, as JSON holds them
    stamps: dict[str, int]  # when each source, folder and shard was last written
    checksums: dict[str, int]  # of each shard

    def save(self, path: Path) -> None:
        files = self.files
        header = {
            "root": os.path.abspath(files.root),
            "passed_over": files.passed_over,
            "reading": files.reading.as_stored(),
            "note": files.note,
            "old": files.has_simple_crops,
            "asked": self.request,
            "stamps": self.stamps,
            "checksums": self.checksums,
        }
        with atomic_write(path) as partial_file, partial_file.open("wb") as file:
            np.savez(
                file,
                header=np.frombuffer(json.dumps(header).encode(), np.uint8),
                text=np.frombuffer(files.packed_names, np.uint8),
                ends=np.frombuffer(files.name_ends, np.uint8),
                spans=np.frombuffer(files.spans, np.uint8),
            )

    @classmethod
    def load(cls, path: Path) -> "Listing | None":
        """Returns the saved listing, or None if its file is absent or damaged."""
        if not path.is_file():
            return None
        try:
            with np.load(path) as arrays:
                header = json.loads(arrays["header"].tobytes())
                files = ImageFiles(
                    Path(header["root"]),
                    reading=ImageOptions.of(header["reading"]),
                    note=header["note"],
                    has_simple_crops=header["old"],
                )
                files.packed_names = bytearray(arrays["text"])
                files.name_ends = array("q", arrays["ends"].tobytes())
                files.spans = array("q", arrays["spans"].tobytes())
            files.passed_over.update(header["passed_over"])
            return cls(files, header["asked"], header["stamps"], header["checksums"])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            warn(f"{path} is damaged, so the images are listed again.")
            return None


def listing_for_run(
    images: Images, exclude: Sequence[str] | None, given: ImageOptions, saved_file: str | None
) -> Listing:
    """Returns the saved listing if it is of these images, and else a new one.

    Images that have moved are listed again by the same rules as before.
    """
    if saved_file == SIMPLE_LISTING:
        return list_images(images, exclude, given, is_simple=True)
    saved = Listing.load(Path(saved_file)) if saved_file else None
    if saved is None:
        return list_images(images, exclude, given)
    if saved.request == _request(images, exclude, given):
        _check_for_changes(saved, images, exclude)
        return saved
    return list_images(
        images,
        exclude,
        given,
        is_simple=saved.files.has_simple_crops,
        keeps_mask_folders=bool(in_mask_folders(saved.files)),
    )


def list_images(
    images: Images,
    exclude: Sequence[str] | None,
    given: ImageOptions,
    is_simple: bool = False,
    keeps_mask_folders: bool = False,
) -> Listing:
    """Lists the photos to pre-train on, and chooses how they are read.

    `is_simple` gives the listing that `SIMPLE_LISTING` describes.
    """
    files = gather(images, exclude)
    if is_simple:
        files = _simply_listed(files, given)
    else:
        if not keeps_mask_folders:
            files = without_mask_folders(files)
        files = without_masks(_in_folder_order(files))
        files = files_for_training(files, ImageOptions(), given)

    watched = [os.path.abspath(path) for path in as_paths(images) + _folders_and_shards(files)]
    stamps = {path: _stamp(path) for path in watched}
    shards = [path for path in stamps if is_shard_name(path) and os.path.isfile(path)]
    checksums = {shard: checksum(shard) for shard in shards}
    return Listing(files, _request(images, exclude, given), stamps, checksums)


def _simply_listed(files: ImageFiles, given: ImageOptions) -> ImageFiles:
    kept = (index for index, name in enumerate(files) if name.lower().endswith(BUILT_IN_SUFFIXES))
    files = files.taken(kept).read_with(ImageOptions(range=BY_TYPE).overridden(given))
    files.has_simple_crops = True
    return files


def _in_folder_order(files: ImageFiles) -> ImageFiles:
    """Sorts the images as if they lay in one folder tree, so that a source's form changes no run.

    They keep their order if two would have one name, as when each shard counts from zero.
    """
    indices = range(len(files))
    key_of = partial(_folder_order_key, files)
    if all(first < second for first, second in pairwise(map(key_of, indices))):
        return files
    keys = [key_of(index) for index in indices]
    order = sorted(indices, key=keys.__getitem__)
    has_namesakes = any(keys[first] == keys[second] for first, second in pairwise(order))
    del keys  # they take much memory
    return files if has_namesakes else files.taken(order)


def _folder_order_key(files: ImageFiles, index: int) -> str:
    name = files[index]
    span = files.span(index)
    if span != NO_SPAN:
        name = name[span.shard_length + 1 :]
    folder, _, file = name.rpartition("/")
    # These separators sort a folder's files first, then its subfolders, then its siblings.
    return folder.replace("/", "\1") + "\0" + file


def _folders_and_shards(files: ImageFiles) -> list[Path]:
    """Returns those that hold an image directly."""
    names = set()
    for index, name in enumerate(files):
        span = files.span(index)
        names.add(name.rpartition("/")[0] if span == NO_SPAN else name[: span.shard_length])
    return [files.root / name for name in names]


def _request(images: Images, exclude: Sequence[str] | None, given: ImageOptions) -> list:
    sources = [os.path.realpath(path) for path in as_paths(images)]
    request = [sources, exclude or None, given.bands, given.range]
    return json.loads(json.dumps(request))  # so that it equals one that was saved


def _stamp(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return NO_STAMP


# Noticing changes.


def _check_for_changes(listing: Listing, images: Images, exclude: Sequence[str] | None) -> None:
    """Refuses a rewritten shard, and warns of new images. Missing ones will show as damaged."""
    root = listing.files.root
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Bring it back to resume.")
    touched = {
        path for path, stamp in listing.stamps.items() if _stamp(path) not in (stamp, NO_STAMP)
    }
    touched_shards = touched & listing.checksums.keys()
    if touched_shards:
        _check_shards_are_the_same(listing, touched_shards)
    if touched - touched_shards:
        _warn_of_new_images(listing.files, images, exclude)


def _check_shards_are_the_same(listing: Listing, shards: set[str]) -> None:
    """Refuses those of the shards that differ. One that was only copied again passes."""
    files = listing.files
    indices_by_shard = defaultdict(list)
    for index, name in enumerate(files):
        indices_by_shard[name[: files.span(index).shard_length]].append(index)

    def is_the_same(shard: str) -> bool:
        if checksum(shard) != listing.checksums[shard]:
            return False
        shard_name = os.path.relpath(shard, files.root)
        present = {_as_listed(member) for member in members(files.root / shard_name)}
        return all(files.source(index) in present for index in indices_by_shard[shard_name])

    rewritten = [shard for shard in shards if not is_the_same(shard)]
    if rewritten:
        raise UserError(f"{some(rewritten)} changed during the run. Restore it, or start anew.")


def _as_listed(member: Member) -> Member:
    return member._replace(name=member.name.lstrip("/"))


def _warn_of_new_images(files: ImageFiles, images: Images, exclude: Sequence[str] | None) -> None:
    with suppress(UserError):  # the run does not need the new list
        present = without_masks(without_mask_folders(gather(images, exclude)))
        new_names = set(present) - set(files)
        if new_names:
            warn(f"The run keeps its own list of images, and ignores the new {some(new_names)}.")
