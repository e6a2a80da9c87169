"""Finds the images in a folder tree, and counts what it passes over."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.decode import Member
from cmtmae_mm.data.dicom import HEADER_BYTES, is_dicom_image
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import is_hidden
from cmtmae_mm.runtime.locks import WORK_FOLDER_MARK
from cmtmae_mm.runtime.outputs import PREDICTED_FOLDERS, PREDICTIONS

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
NETPBM_SUFFIXES = (".ppm", ".pgm", ".pbm")
OTHER_BUILT_IN_SUFFIXES = (".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif")
BUILT_IN_SUFFIXES = JPEG_SUFFIXES + NETPBM_SUFFIXES + OTHER_BUILT_IN_SUFFIXES
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
DICOM_SUFFIXES = (".dcm", ".dicom")
SUFFIXES = set(BUILT_IN_SUFFIXES + HEIF_SUFFIXES + DICOM_SUFFIXES)
# Files that lie beside images in such numbers that they are not opened to see if they are DICOM.
SIDECAR_SUFFIXES = {".txt", ".json", ".xml", ".csv", ".cls", ".npy", ".npz", ".mat", ".tar"}


class OptionalFormat(NamedTuple):
    """An image format that is read only if a further package is installed."""

    name: str
    suffixes: tuple[str, ...]
    module: str
    package: str


OPTIONAL_FORMATS = (
    OptionalFormat("HEIC", HEIF_SUFFIXES, module="pillow_heif", package="pillow-heif"),
    OptionalFormat("DICOM", DICOM_SUFFIXES, module="pydicom", package="pydicom"),
)


def find_images(folder: str | Path) -> ImageFiles:
    """Returns every image below `folder`."""
    files = ImageFiles(Path(folder).expanduser())
    if not files.root.is_dir():
        raise UserError(f"There is no folder {files.root}. Give the folder that holds the images.")
    for name in walk(files.root, files.passed_over, readable_suffixes()):
        files.append(name)
    check_found(files)
    return files


def check_found(files: ImageFiles) -> None:
    """Refuses a set without images, and warns of those that a further package would read."""
    for optional in OPTIONAL_FORMATS:
        count = sum(files.passed_over[suffix] for suffix in optional.suffixes)
        if count:
            warn(
                f"Passed over {count:,} {optional.name} files. "
                f"To read them: pip install {optional.package}"
            )
    if not files:
        kinds = [suffix.removeprefix(".") for suffix in readable_suffixes()]
        raise UserError(
            f"Found {files.summary()}. The suffixes read are {some(kinds, limit=len(kinds))}."
        )


# Telling an image by its name.


def readable_suffixes() -> set[str]:
    """Returns the suffixes of the formats that this installation reads."""
    suffixes = set(BUILT_IN_SUFFIXES)
    for optional in OPTIONAL_FORMATS:
        if find_spec(optional.module):
            suffixes.update(optional.suffixes)
    return suffixes


def is_image_file(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES


def without_image_suffix(name: str) -> str:
    """Returns the name without an image's suffix. One such as 1.2.840.55 stays whole."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in SUFFIXES else name


def suffix_of(file: str | Path | Member) -> str:
    """Returns the suffix in lower case, or `.dcm` for a DICOM image of any name, such as IM0001."""
    name = file.name if isinstance(file, Member) else file
    suffix = os.path.splitext(name)[1].lower()
    if suffix in SUFFIXES or suffix in SIDECAR_SUFFIXES:
        return suffix
    return ".dcm" if is_dicom_image(_header_of(file)) else suffix


def _header_of(file: str | Path | Member) -> bytes:
    """Returns a file's first bytes, or none if it cannot be opened."""
    if isinstance(file, Member) and file.size < HEADER_BYTES:
        return b""
    path = file.shard if isinstance(file, Member) else file
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # opening a pipe would block
        return b""
    with open(path, "rb") as opened:
        if isinstance(file, Member):
            opened.seek(file.offset)
        return opened.read(HEADER_BYTES)


# Walking a folder tree.


def walk(root: Path, passed_over: Counter[str], suffixes: Collection[str]) -> Iterator[str]:
    """Yields the relative names of the files with these suffixes, and counts the others.

    A folder's own files come before its subfolders. Links are followed, but no folder is entered
    twice, and none that lies above the root.
    """
    entered = {_identity(folder) for folder in (root, *root.resolve().parents)}
    return _Walk(passed_over, suffixes, entered).names_below(str(root), prefix="")


@dataclass
class _Walk:
    passed_over: Counter[str]
    suffixes: Collection[str]
    entered: set[tuple[int, int]]

    def names_below(self, folder: str, prefix: str) -> Iterator[str]:
        file_names, folder_names = self._sorted_entries(folder)
        for name in file_names:
            yield prefix + name
        for name in folder_names:
            path = os.path.join(folder, name)
            if self._should_enter(path):
                self.entered.add(_identity(path))
                yield from self.names_below(path, f"{prefix}{name}/")

    def _sorted_entries(self, folder: str) -> tuple[list[str], list[str]]:
        """Returns the names of the wanted files, and those of the subfolders."""
        files: list[str] = []
        real_folders: list[str] = []
        linked_folders: list[str] = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    self.passed_over["hidden"] += 1
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    self.passed_over["broken links"] += 1
                elif entry.is_dir():
                    folders = linked_folders if entry.is_symlink() else real_folders
                    folders.append(entry.name)
                else:
                    suffix = suffix_of(entry.path)
                    if suffix in self.suffixes and entry.is_file():
                        files.append(entry.name)
                    else:
                        self.passed_over[suffix or "without a suffix"] += 1
        # Real folders come first, so that one which is also linked keeps its own name.
        return sorted(files), sorted(real_folders) + sorted(linked_folders)

    def _should_enter(self, folder: str) -> bool:
        if not os.access(folder, os.R_OK | os.X_OK):
            self.passed_over["unreadable folders"] += 1
            return False
        if os.path.exists(os.path.join(folder, WORK_FOLDER_MARK)):
            self.passed_over["work folders"] += 1
            self._warn_of_images_in(folder)
            return False
        if _holds_predictions(folder):
            self.passed_over["folders of predictions"] += 1
            return False
        return _identity(folder) not in self.entered

    def _warn_of_images_in(self, work_folder: str) -> None:
        count = sum(Path(name).suffix.lower() in self.suffixes for name in os.listdir(work_folder))
        if count:
            warn(
                f"Passed over the work folder {work_folder}, with {count:,} images. To read them, "
                f"name that folder, or delete its {WORK_FOLDER_MARK}."
            )


def _holds_predictions(folder: str) -> bool:
    parent, name = os.path.split(folder)
    return name in PREDICTED_FOLDERS and os.path.exists(os.path.join(parent, PREDICTIONS.record))


def _identity(folder: str | Path) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino
