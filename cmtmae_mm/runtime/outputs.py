"""The one rule for replacing files: a command replaces only what it wrote, if that is unchanged.

A hidden record beside the outputs has a line with each file's name and the digest of its bytes.
What must never be replaced, such as exported weights or a table with labels, is left out of it.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.files import atomic_write, digest_of_bytes, is_hidden
from cmtmae_mm.runtime.locks import held


class Outputs(NamedTuple):
    """What a command writes to a folder."""

    command: str
    record: str  # the name of the hidden file
    names: tuple[str, ...]  # of its files and folders, which are checked before any work


# Commands that list images pass over these two folders where the record lies beside them.
PREDICTED_FOLDERS = ("masks", "shown")
PREDICTIONS = Outputs(
    "predict", ".cmtmae.predictions", ("predictions.csv", "detections.json", *PREDICTED_FOLDERS)
)


class OutputFolder:
    """Writes a command's files, and keeps the record of them."""

    def __init__(self, path: Path, outputs: Outputs, record: IO[bytes]) -> None:
        self.path, self._outputs, self._record = path, outputs, record
        self._recorded = _read_record(record)
        self._written: dict[str, str] = {}

    @contextmanager
    def write(self, name: str, is_replaceable: bool = True) -> Iterator[Path]:
        """As `atomic_write`. The record comes first, so a killed run leaves nothing unowned."""
        self._check(name)
        with atomic_write(self.path / name) as partial:
            yield partial
            self._written[name] = _digest(partial) if is_replaceable else ""
            self._note(name, self._written[name])

    def write_text(self, name: str, text: str) -> None:
        with self.write(name) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")

    def earlier_files(self) -> list[str]:
        """Names the outputs that exist. Refuses any other file there, such as a corrected mask."""
        paths = (path for name in self._outputs.names for path in _files_at(self.path / name))
        names = [path.relative_to(self.path).as_posix() for path in paths]
        for name in names:
            self._check(name)
        return names

    def drop(self, earlier: list[str]) -> None:
        """Deletes those of the `earlier` files that this run has not written again."""
        for name in set(earlier) - self._written.keys():
            (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):  # the record keeps the folder itself
                os.removedirs((self.path / name).parent)
        kept = {name: {digest} for name, digest in self._written.items()}
        self._record.truncate(0)
        for name, digests in (self._recorded | kept).items():
            for digest in digests if (self.path / name).exists() else ():
                self._note(name, digest)

    def _check(self, name: str) -> None:
        path = self.path / name
        is_plain_file = path.is_file() and not path.is_symlink()
        is_empty = is_plain_file and not path.stat().st_size
        if not os.path.lexists(path) or is_empty:
            return
        if not self._recorded.get(name) or not is_plain_file:
            raise _not_written_by(self._outputs.command, path)
        if _digest(path) not in self._recorded[name]:
            raise UserError(f"{path} has changed since it was written. Choose another name.")

    def _note(self, name: str, digest: str) -> None:
        if digest:
            self._recorded[name].add(digest)
            self._record.write(f"\n{json.dumps([name, digest])}".encode())
            self._record.flush()


@contextmanager
def output_folder(path: Path, outputs: Outputs) -> Iterator[OutputFolder]:
    """Admits one run at a time. Once that ends well, the outputs are that run's alone."""
    record = path / outputs.record
    try:
        path.mkdir(parents=True, exist_ok=True)
        record.touch()
    except OSError as error:
        raise UserError(f"Could not write to {path}: {error.strerror or error}.") from error
    with held(record, path) as file:
        try:
            folder = OutputFolder(path, outputs, file)
            earlier = folder.earlier_files()
            yield folder
            folder.drop(earlier)
        finally:
            if not record.stat().st_size:
                record.unlink()


def output_files(command: str, path: Path, *beside: Path) -> AbstractContextManager[OutputFolder]:
    """As `output_folder`, for a file that the user names and any that go with it."""
    for each in (path, *beside):
        if each.is_dir():
            raise UserError(f"{each} is a folder. Give the output a file's name.")
    names = tuple(each.name for each in (path, *beside))
    return output_folder(path.parent, Outputs(command, f".{path.name}.cmtmae", names))


def check_unused(folder: Path) -> None:
    """For outputs that fill a folder and get no record."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another name.")


def _read_record(record: IO[bytes]) -> dict[str, set[str]]:
    digests = defaultdict(set)
    record.seek(0)
    for line in record:
        with suppress(ValueError):  # a line that was cut short
            name, digest = json.loads(line)
            digests[name].add(digest)
    return digests


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return digest_of_bytes(file)


def _files_at(path: Path) -> Iterator[Path]:
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            if not is_hidden(child.name):
                yield from _files_at(child)
    elif os.path.lexists(path):
        yield path


def _not_written_by(command: str, path: Path) -> UserError:
    return UserError(f"{path} exists, and `{command}` did not write it. Choose another name.")
