"""What a command does in its work folder: lock, compare, resume, finish."""

from abc import ABC, abstractmethod
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any, ClassVar, Generic

from cmtmae_mm.engine.request import AnyRequest
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.files import RECORDS, absolute, read_json
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.weights.checkpoints import checkpoints_in

POSITIONAL = ("images", "task", "encoder")


class WorkFolder(ABC, Generic[AnyRequest]):
    """The folder of one run. Until something has been saved in it, the request may change."""

    command: ClassVar[str]
    result: ClassVar[str]  # the file that is written last
    runs: ClassVar[tuple[str, ...]]  # the folders that hold checkpoints
    written: ClassVar[tuple[str, ...]]  # whatever else it would overwrite

    def __init__(self, path: str | Path, request: AnyRequest) -> None:
        self.path = Path(absolute(path))
        self.request = request
        self.record = self.path / RECORDS[self.command]

    def run(self) -> None:
        if not self.record.exists():
            self._refuse_other_contents()
        with locked(self.path):
            if not self.has_begun():
                self.begin()
            else:
                self.compare(read_json(self.record))
                if self.is_finished():
                    print("This run is already finished.")
                    return
                print(f"Resuming the run in {self.path}", flush=True)
                self.resume()
            self.finish()

    def has_begun(self) -> bool:
        return (self.path / self.result).exists() or bool(self.checkpoints())

    def is_finished(self) -> bool:
        return (self.path / self.result).exists()

    def checkpoints(self) -> list[Path]:
        return [path for run in self.runs for path in checkpoints_in(self.path / run)]

    def check_request(self, saved: dict[str, Any], hint: str = "") -> None:
        """Refuses another request than the `saved` one. What that lacks had its default."""
        defaults = {
            field.name: field.default
            for field in fields(self.request)
            if field.default is not MISSING
        }
        before, now = _as_flags(defaults | saved), _as_flags(asdict(self.request))
        check_unchanged(before, now, self.path, hint)

    def refuse_taken(self, paths: list[Path]) -> None:
        for path in paths:
            if path.exists():
                raise UserError(
                    f"{self.path} holds a {path.name} of its own, or the results of another run. "
                    "Choose another --work-dir."
                )

    @abstractmethod
    def compare(self, saved: dict[str, Any]) -> None:
        """Refuses to go on with another request or other data than the record has."""

    @abstractmethod
    def begin(self) -> None:
        """Plans the run, and saves its record and its configs."""

    @abstractmethod
    def resume(self) -> None:
        """Takes up the saved configs, as the user may have edited them."""

    @abstractmethod
    def finish(self) -> None:
        """Trains what is left, and writes the result."""

    def _refuse_other_contents(self) -> None:
        names = [self.result, *self.written, *RECORDS.values()]
        self.refuse_taken([self.path / name for name in names] + self.checkpoints())


def _as_flags(request: dict[str, Any]) -> dict[str, Any]:
    """Returns a request under the names that the command's help has."""
    flags = {}
    for name, value in request.items():
        if name in POSITIONAL:
            flags[name.upper()] = value
        elif name == "flip":
            flags["--no-flip"] = not value
        else:
            flags[f"--{name.replace('_', '-')}"] = value
    return flags
