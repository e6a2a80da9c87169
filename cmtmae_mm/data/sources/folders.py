"""The images in a folder, as it is."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path

from cmtmae_mm.data.decode import Member
from cmtmae_mm.data.dicom import HEAD, is_dicom_image
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import is_hidden
from cmtmae_mm.runtime.locks import WORK_FOLDER_MARK
from cmtmae_mm.runtime.outputs import PREDICTED_FOLDERS, PREDICTIONS

HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
DICOM_SUFFIXES = (".dcm", ".dicom")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm", *HEIF_SUFFIXES, *DICOM_SUFFIXES),
}
EXTRAS = {"HEIC": (HEIF_SUFFIXES, "pillow_heif"), "DICOM": (DICOM_SUFFIXES, "pydicom")}
# Files that lie beside images in such numbers that they are not opened to see if they are DICOM.
SIDECAR_SUFFIXES = {".txt", ".json", ".xml", ".csv", ".cls", ".npy", ".npz", ".mat", ".tar"}


def find_images(folder: str | Path) -> ImageFiles:
    """Every image below `folder`."""
    files = ImageFiles(Path(folder).expanduser())
    if not files.root.is_dir():
        raise UserError(f"There is no folder {files.root}. Give the folder that holds the images.")
    for name in walk(files.root, files.passed_over, readable_suffixes()):
        files.append(name)
    return check_found(files)


def suffix_of(file: str | Path | Member) -> str:
    """The suffix in lower case. It is `.dcm` for a DICOM image of any name, such as IM0001."""
    suffix = os.path.splitext(file.name if isinstance(file, Member) else file)[1].lower()
    if suffix in SUFFIXES or suffix in SIDECAR_SUFFIXES:
        return suffix
    return DICOM_SUFFIXES[0] if is_dicom_image(_head_of(file)) else suffix


def _head_of(file: str | Path | Member) -> bytes:
    """The first bytes, or none of a file that cannot be opened."""
    path, start = (file.shard, file.offset) if isinstance(file, Member) else (file, 0)
    is_short = isinstance(file, Member) and file.size < HEAD
    if is_short or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with open(path, "rb") as opened:
        opened.seek(start)
        return opened.read(HEAD)


def is_image_file(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES


def without_image_suffix(name: str) -> str:
    """A name such as 1.2.840.55 has none, and stays whole."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in SUFFIXES else name


def readable_suffixes() -> set[str]:
    return SUFFIXES.difference(*(own for own, module in EXTRAS.values() if not find_spec(module)))


def check_found(files: ImageFiles) -> ImageFiles:
    for kind, (suffixes, module) in EXTRAS.items():
        package = module.replace("_", "-")
        if count := sum(files.passed_over[suffix] for suffix in suffixes):
            warn(f"Passed over {count:,} {kind} files. To read them: pip install {package}")
    if not files:
        kinds = some([suffix[1:] for suffix in readable_suffixes()], len(SUFFIXES))
        raise UserError(f"Found {files.summary()}. The suffixes read are {kinds}.")
    return files


def walk(root: Path, passed_over: Counter[str], suffixes: Collection[str]) -> Iterator[str]:
    """Relative names. Links are followed, and each folder is entered once."""
    entered = {_identity(above) for above in (root, *root.resolve().parents)}
    return _walk(str(root), "", entered, passed_over, suffixes)


def _identity(folder: str | Path) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _walk(
    folder: str,
    prefix: str,
    entered: set[tuple[int, int]],
    passed_over: Counter[str],
    suffixes: Collection[str],
) -> Iterator[str]:
    names, subfolders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            suffix, link = suffix_of(entry.path), entry.is_symlink()
            if is_hidden(entry.name):
                passed_over["hidden"] += 1
            elif link and not os.path.exists(entry.path):
                passed_over["broken links"] += 1
            elif entry.is_dir():
                subfolders.append((link, entry.name))
            elif suffix in suffixes and entry.is_file():
                names.append(entry.name)
            else:
                passed_over[suffix or "without a suffix"] += 1
    yield from (prefix + name for name in sorted(names))
    for _, name in sorted(subfolders):  # real folders first, so that they keep their own names
        path = os.path.join(folder, name)
        if not os.access(path, os.R_OK | os.X_OK):
            passed_over["unreadable folders"] += 1
        elif os.path.exists(os.path.join(path, WORK_FOLDER_MARK)):
            passed_over["work folders"] += 1
            _warn_of_photos_in(path, suffixes)
        elif name in PREDICTED_FOLDERS and os.path.exists(os.path.join(folder, PREDICTIONS.record)):
            passed_over["folders of predictions"] += 1
        elif (identity := _identity(path)) not in entered:
            entered.add(identity)
            yield from _walk(path, f"{prefix}{name}/", entered, passed_over, suffixes)


def _warn_of_photos_in(work_folder: str, suffixes: Collection[str]) -> None:
    if count := sum(Path(name).suffix.lower() in suffixes for name in os.listdir(work_folder)):
        warn(
            f"Passed over the work folder {work_folder}, with {count:,} images. To read them, "
            f"name that folder, or delete its {WORK_FOLDER_MARK}."
        )
