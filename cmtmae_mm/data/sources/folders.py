"""The images in a folder, as it is."""

import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.locks import WORK_FOLDER_MARK

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm"),
}


class ImageFiles(Sequence[str]):
    """Paths relative to `root`, in a fixed order.

    They are packed into two flat buffers. A list of strings would be copied into every forked
    worker as its reference counts change.
    """

    def __init__(self, root: Path, names: Iterable[str]) -> None:
        self.root = root
        self.passed_over: Counter[str] = Counter()
        self._text, self._ends = bytearray(), array("q", [0])
        for name in names:
            self._text += os.fsencode(name)
            self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        index = range(len(self))[index]
        return os.fsdecode(bytes(self._text[self._ends[index] : self._ends[index + 1]]))

    def path(self, index: int) -> Path:
        return self.root / self[index]

    def fingerprint(self) -> str:
        return f"{len(self)} files, {hashlib.sha256(self._text).hexdigest()[:8]}"

    def spread(self, limit: int) -> "ImageFiles":
        """At most `limit` of the files, evenly spaced."""
        count = min(limit, len(self))
        return ImageFiles(self.root, (self[i * len(self) // count] for i in range(count)))

    def summary(self) -> str:
        others = ", ".join(f"{count:,} {kind}" for kind, count in self.passed_over.most_common(6))
        line = f"{len(self):,} images in {self.root}"
        return f"{line}; passed over {self.passed_over.total():,} ({others})" if others else line


def find_images(folder: str | Path) -> ImageFiles:
    """Every image below `folder`. Links are followed, and each folder is entered once."""
    root, passed_over = Path(folder).expanduser(), Counter[str]()
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Give the folder that holds the images.")
    entered = {_identity(above) for above in (root, *root.resolve().parents)}
    files = ImageFiles(root, _walk(str(root), "", entered, passed_over))
    files.passed_over = passed_over
    if not files:
        kinds = some([suffix[1:] for suffix in SUFFIXES], len(SUFFIXES))
        raise UserError(f"Found {files.summary()}. The suffixes read are {kinds}.")
    return files


def _identity(folder: str | Path) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _walk(
    folder: str, prefix: str, entered: set[tuple[int, int]], passed_over: Counter[str]
) -> Iterator[str]:
    names, subfolders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            suffix, link = os.path.splitext(entry.name)[1].lower(), entry.is_symlink()
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
                passed_over["hidden"] += 1
            elif link and not os.path.exists(entry.path):
                passed_over["broken links"] += 1
            elif entry.is_dir():
                subfolders.append((link, entry.name))
            elif suffix in SUFFIXES and entry.is_file():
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
        elif (identity := _identity(path)) not in entered:
            entered.add(identity)
            yield from _walk(path, f"{prefix}{name}/", entered, passed_over)
