"""Finding and reading training checkpoints."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file

from cmtmae_mm.compat.pickles import load_safely
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.log import warn

FORMAT_VERSION = 1


class Checkpoint(NamedTuple):
    """A pre-training checkpoint."""

    path: Path
    content: dict[str, Any]

    @property
    def run(self) -> dict[str, Any]:
        """What this package records beside mmengine's entries; see docs/formats.md."""
        return self.content["meta"]["cmtmae"]


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade cmtmae_mm."
        )


def read_weights_file(path: Path) -> dict[str, Any]:
    """Any safetensors or torch file. Nothing in it is executed."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a checkpoint or an encoder file.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
                if archive.testzip():
                    raise ValueError("a checksum does not match")
        content = load_safely(path)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a weights file, or holds Python objects that are unsafe to load."
        ) from error
    except Exception as error:  # a damaged file can fail anywhere in the parsers
        raise UserError(f"{path} is damaged or no weights file: {first_line(error)}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not named weights.")
    return content


def checkpoints_in(folder: Path) -> list[Path]:
    """A work folder's checkpoints, newest first."""
    found = [path for path in folder.glob("step_*.pth") if re.fullmatch(r"step_\d+", path.stem)]
    return sorted(found, key=lambda path: int(path.stem.removeprefix("step_")), reverse=True)


def read_checkpoint(source: Path) -> Checkpoint:
    """A checkpoint file, or the newest whole one in a work folder."""
    checkpoint = _newest_whole(source) if source.is_dir() else _read(source)
    if "cmtmae" not in checkpoint.content.get("meta", {}):
        raise UserError(
            f"{checkpoint.path} is not a pre-training checkpoint of cmtmae_mm. "
            "Give a step_N.pth file or the work folder that holds it."
        )
    check_version(checkpoint.run["format_version"], checkpoint.path)
    return checkpoint


def _read(path: Path) -> Checkpoint:
    return Checkpoint(path, read_weights_file(path))


def _newest_whole(folder: Path) -> Checkpoint:
    stages = (folder, folder / "stage2", folder / "stage1")
    for path in (path for stage in stages for path in checkpoints_in(stage)):
        try:
            return _read(path)
        except UserError as error:
            warn(f"{error} Trying the checkpoint before it.")
    raise UserError(
        f"{folder} holds no whole checkpoint. Restore a step_N.pth, or train it afresh."
    )
