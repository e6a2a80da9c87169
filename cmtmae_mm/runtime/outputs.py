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

# Commands that list images pass over these folders where the record of `predict` lies beside them.
PREDICTED_FOLDERS = ("masks", "shown")


class Outputs(NamedTuple):
    """What a command writes to a folder."""

    command: str
    record: str  # the name of the hidden file
    names: tuple[str, ...]  # of its files and folders, which are checked before any work


PREDICTIONS = Outputs(
    command="predict",
    record=".cmtmae.predictions",
    names=("predictions.csv", "detections.json", *PREDICTED_FOLDERS),
)


class OutputFolder:
    """Writes a command's files, and keeps the record of them."""

    def __init__(self, path: Path, outputs: Outputs, record: IO[bytes]) -> None:
        self.path = path
        self._outputs = outputs
        self._record = record
        self._recorded = _read_record(record)  # every digest that each file may have
        self._written: dict[str, str | None] = {}  # by this run; None if it is not replaceable

    @contextmanager
    def write(self, name: str, is_replaceable: bool = True) -> Iterator[Path]:
        """Yields a path to write to, as `atomic_write` does.

        The file is recorded before it takes its place, so a killed run leaves nothing unrecorded.
        """
        self._check_replaceable(name)
        with atomic_write(self.path / name) as partial:
            yield partial
            digest = _digest(partial) if is_replaceable else None
            self._written[name] = digest
            if digest:
                self._add_to_record(name, digest)

    def write_text(self, name: str, text: str) -> None:
        with self.write(name) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")

    def earlier_files(self) -> list[str]:
        """Names the outputs that exist. Refuses any other file there, such as a corrected mask."""
        names = []
        for output in self._outputs.names:
            for path in _files_at(self.path / output):
                name = path.relative_to(self.path).as_posix()
                self._check_replaceable(name)
                names.append(name)
        return names

    def drop(self, earlier: list[str]) -> None:
        """Deletes those of the `earlier` files that this run has not written again."""
        for name in set(earlier) - self._written.keys():
            path = self.path / name
            path.unlink(missing_ok=True)
            with suppress(OSError):  # it stops at a folder that is not empty, such as the record's
                os.removedirs(path.parent)
        self._shorten_record()

    def _shorten_record(self) -> None:
        """Forgets the files that are gone, and the earlier digests of those written again."""
        for name, digest in self._written.items():
            self._recorded[name] = {digest} if digest else set()
        self._record.truncate(0)
        for name, digests in self._recorded.items():
            if (self.path / name).exists():
                for digest in digests:
                    self._add_to_record(name, digest)

    def _check_replaceable(self, name: str) -> None:
        path = self.path / name
        is_plain_file = path.is_file() and not path.is_symlink()
        is_empty = is_plain_file and not path.stat().st_size
        if not os.path.lexists(path) or is_empty:
            return
        if not self._recorded.get(name) or not is_plain_file:
            command = self._outputs.command
            raise UserError(
                f"{path} exists, and `{command}` did not write it. Choose another name."
            )
        if _digest(path) not in self._recorded[name]:
            raise UserError(f"{path} has changed since it was written. Choose another name.")

    def _add_to_record(self, name: str, digest: str) -> None:
        self._recorded[name].add(digest)
        # The newline comes first, which ends a line that a killed run has cut short.
        self._record.write(f"\n{json.dumps([name, digest])}".encode())
        self._record.flush()


@contextmanager
def output_folder(path: Path, outputs: Outputs) -> Iterator[OutputFolder]:
    """Opens a folder to one run at a time. If that run ends well, only its outputs remain."""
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
    """Opens the `output_folder` of a file that the user names, and of any that go with it."""
    files = (path, *beside)
    for file in files:
        if file.is_dir():
            raise UserError(f"{file} is a folder. Give the output a file's name.")
    names = tuple(file.name for file in files)
    outputs = Outputs(command, record=f".{path.name}.cmtmae", names=names)
    return output_folder(path.parent, outputs)


def check_unused(folder: Path) -> None:
    """Refuses a folder that holds anything, for outputs that fill one and get no record."""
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
    """Yields the path itself, or the visible files below it. Links are not followed."""
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            if not is_hidden(child.name):
                yield from _files_at(child)
    elif os.path.lexists(path):
        yield path
