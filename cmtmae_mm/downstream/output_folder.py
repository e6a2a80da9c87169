"""The folder that `predict` or `evaluate` writes to, with a record of what it wrote there."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from cmtmae_mm.data.digests import digest_of
from cmtmae_mm.data.sources.folders import is_hidden
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.locks import PREDICTED_FOLDERS, PREDICTIONS_RECORD, held
from cmtmae_mm.weights.atomic import atomic_write


class Kind(NamedTuple):
    command: str
    record: str
    outputs: tuple[str, ...]  # its files and folders


PREDICTIONS = Kind(
    "predict", PREDICTIONS_RECORD, ("predictions.csv", "detections.json", *PREDICTED_FOLDERS)
)
EVALUATIONS = Kind("evaluate", ".cmtmae.evaluation", ("scores.json", "report.html"))


class OutputFolder:
    """A file is ours if the record has a line with its name and the digest of its bytes."""

    def __init__(self, path: Path, kind: Kind, record: IO[bytes]) -> None:
        self.path, self.kind, self._record = path, kind, record
        self.written: dict[str, str] = {}

    @contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """As `atomic_write`. The record comes first, so a killed run leaves nothing unowned."""
        with atomic_write(self.path / name) as partial:
            yield partial
            self.written[name] = digest_of(partial)
            self._note({name: self.written[name]})

    def earlier_files(self) -> list[str]:
        """Refuses a folder whose outputs hold anything else, such as a corrected mask."""
        self._record.seek(0)
        digests = defaultdict(set)
        for line in self._record:
            with suppress(ValueError):  # a line that was cut short
                name, digest = json.loads(line)
                digests[name].add(digest)
        paths = (path for name in self.kind.outputs for path in _files_at(self.path / name))
        found = {path.relative_to(self.path).as_posix(): path for path in paths}
        for name, path in found.items():
            if name not in digests or not path.is_file():
                raise _not_ours(path, self.kind)
            if digest_of(path) not in digests[name]:
                raise UserError(f"{path} has changed since it was written. Choose another -o.")
        return list(found)

    def drop(self, earlier: list[str]) -> None:
        """Those that this run has not written again."""
        for name in set(earlier) - self.written.keys():
            (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):  # the record keeps the folder itself
                os.removedirs((self.path / name).parent)
        self._record.truncate(0)
        self._note(self.written)

    def _note(self, digests: dict[str, str]) -> None:
        self._record.write("".join(f"\n{json.dumps(pair)}" for pair in digests.items()).encode())
        self._record.flush()


@contextmanager
def output_folder(path: Path, kind: Kind) -> Iterator[OutputFolder]:
    """One run at a time. Once it ends well, the outputs are this run's alone."""
    record = path / kind.record
    taken = [path / name for name in kind.outputs if (path / name).exists()]
    if taken and not record.exists():
        raise _not_ours(taken[0], kind)
    path.mkdir(parents=True, exist_ok=True)
    with held(record, path) as file:
        earlier = (folder := OutputFolder(path, kind, file)).earlier_files()
        yield folder
        folder.drop(earlier)


def _files_at(path: Path) -> Iterator[Path]:
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            if not is_hidden(child.name):
                yield from _files_at(child)
    elif os.path.lexists(path):
        yield path


def _not_ours(path: Path, kind: Kind) -> UserError:
    return UserError(f"{path} exists, and `{kind.command}` did not write it. Choose another -o.")
