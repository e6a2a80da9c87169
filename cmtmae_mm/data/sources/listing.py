"""A run's own list of images, so that its data stays the same while the folders change."""

import json
import os
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.data.ranges import with_reading
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import DICOM_SUFFIXES, HEIF_SUFFIXES, SUFFIXES
from cmtmae_mm.data.sources.gather import Images, as_paths, gather, in_folder_order
from cmtmae_mm.data.sources.photos import in_mask_folders, without_mask_folders, without_masks
from cmtmae_mm.data.sources.shards import checksum, members
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.image_options import BY_TYPE, ImageOptions
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import atomic_write

LISTING_FILE = "images.npz"
SIMPLE_LISTING = "simple"  # in that file's place: every image by its suffix, with simple crops


class Listing(NamedTuple):
    files: ImageFiles
    asked: list  # the sources and the options that made it
    stamps: dict[str, int]  # when each source, folder and shard was last written
    checksums: dict[str, int]  # of each shard

    def save(self, path: Path) -> None:
        files = self.files
        facts: dict[str, Any] = {
            "root": os.path.abspath(files.root),
            "passed_over": files.passed_over,
        }
        facts |= {
            "reading": asdict(files.reading),
            "note": files.note,
            "old": files.has_simple_crops,
        }
        facts |= {"asked": self.asked, "stamps": self.stamps, "checksums": self.checksums}
        header = json.dumps(facts).encode()
        parts: dict[str, Any] = {
            "header": header,
            "text": files.text,
            "ends": files.ends,
            "spans": files.spans,
        }
        with atomic_write(path) as partial, partial.open("wb") as file:
            arrays: Any = {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}
            np.savez(file, **arrays)

    def note_changes(self, images: Images, exclude: Sequence[str] | None) -> None:
        """It lists again only if a folder has changed. Missing files will show as damaged."""
        if not self.files.root.is_dir():
            raise UserError(f"There is no folder {self.files.root}. Bring it back to resume.")
        changed = [path for path, stamp in self.stamps.items() if _stamp(path) not in (stamp, -1)]
        if shards := self._rewritten({*changed} & {*self.checksums}):
            raise UserError(f"{some(shards)} changed during the run. Restore it, or start anew.")
        with suppress(UserError):
            if {*changed} - {*self.checksums} and (
                new := {*without_masks(without_mask_folders(gather(images, exclude)))}
                - {*self.files}
            ):
                warn(f"The run keeps its own list of images, and ignores the new {some(new)}.")

    def _rewritten(self, shards: set[str]) -> list[str]:
        """Those that are no longer the same. A shard that was only copied again is."""
        if not shards:
            return []
        files, indices = self.files, defaultdict(list)
        for index, name in enumerate(files):
            indices[name[: files.span(index)[0]]].append(index)

        def is_same(shard: str) -> bool:
            place = os.path.relpath(shard, files.root)
            now = {(f"{place}/{name.lstrip('/')}", *span) for name, *span in members(Path(shard))}
            return all((files[i], *files.span(i)[1:]) in now for i in indices[place])

        return [s for s in shards if checksum(s) != self.checksums[s] or not is_same(s)]


def own_listing(
    images: Images, exclude: Sequence[str] | None, given: ImageOptions, saved: str | None
) -> Listing:
    """The `saved` one, if it is of these images. Moved ones are listed again, and read alike."""
    if saved == SIMPLE_LISTING:
        return list_images(images, exclude, given, is_simple=True)
    if not saved or not (before := read_listing(Path(saved))):
        return list_images(images, exclude, given)
    if before.asked == asked_for(images, exclude, given):
        before.note_changes(images, exclude)
        return before
    had_mask_folders = bool(in_mask_folders(before.files))
    return list_images(images, exclude, given, before.files.has_simple_crops, had_mask_folders)


def asked_for(images: Images, exclude: Sequence[str] | None, given: ImageOptions) -> list:
    sources = [os.path.realpath(path) for path in as_paths(images)]
    return json.loads(json.dumps([sources, exclude or None, given.bands, given.range]))


def list_images(
    images: Images,
    exclude: Sequence[str] | None,
    given: ImageOptions,
    is_simple: bool = False,
    keeps_mask_folders: bool = False,
) -> Listing:
    """`is_simple` is for `SIMPLE_LISTING`."""
    files = gather(images, exclude)
    if is_simple:
        known = tuple(SUFFIXES.difference(HEIF_SUFFIXES, DICOM_SUFFIXES))
        files = files.taken(i for i, name in enumerate(files) if name.lower().endswith(known))
        files = files.read_with(ImageOptions(range=BY_TYPE).overridden(given))
        files.has_simple_crops = True
    else:
        files = files if keeps_mask_folders else without_mask_folders(files)
        files = with_reading(without_masks(in_folder_order(files)), ImageOptions(), given)
    places = {name[: files.span(i)[0] or max(0, name.rfind("/"))] for i, name in enumerate(files)}
    paths = map(os.path.abspath, (*as_paths(images), *(files.root / place for place in places)))
    stamps = {path: _stamp(path) for path in paths}
    shards = (path for path in stamps if path.lower().endswith(".tar") and os.path.isfile(path))
    checksums = {shard: checksum(shard) for shard in shards}
    return Listing(files, asked_for(images, exclude, given), stamps, checksums)


def read_listing(path: Path) -> Listing | None:
    if not path.is_file():
        return None
    try:
        with np.load(path) as parts:
            facts = json.loads(parts["header"].tobytes())
            reading = ImageOptions.of(facts["reading"])
            files = ImageFiles(Path(facts["root"]), (), reading, facts["note"], facts["old"])
            files.text = bytearray(parts["text"])
            files.ends, files.spans = (
                array("q", parts[name].tobytes()) for name in ("ends", "spans")
            )
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        warn(f"{path} is damaged, so the images are listed again.")
        return None
    files.passed_over.update(facts["passed_over"])
    return Listing(files, facts["asked"], facts["stamps"], facts.get("checksums", {}))


def _stamp(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return -1
