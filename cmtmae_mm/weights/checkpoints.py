"""Finding and reading training checkpoints."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import load_file

from cmtmae_mm.compat.pickles import load_safely
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.log import warn

FORMAT_VERSION = 2
SERIES = ("step", "epoch", "iter")  # ours, and the two of mmengine's CheckpointHook


class Checkpoint(NamedTuple):
    """A checkpoint that holds one of our models."""

    path: Path
    content: dict[str, Any]

    @property
    def run(self) -> dict[str, Any]:
        """What this package records beside mmengine's entries; see docs/formats.md."""
        return header_of(self.content) or {}

    @property
    def step(self) -> int:
        return self.content.get("meta", {}).get("iter", 0)


def header_of(content: dict[str, Any]) -> dict[str, Any] | None:
    """Our runner's record, or else the one that the model or its backbone left in its state."""
    modules = getattr(content.get("state_dict", content), "_metadata", {})
    places = (content.get("meta", {}), modules.get("", {}), modules.get("backbone", {}))
    return next((place["cmtmae"] for place in places if "cmtmae" in place), None)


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
        content = _read_safetensors(path) if path.suffix == ".safetensors" else _read_torch(path)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a weights file, or holds Python objects that are unsafe to load."
        ) from error
    except Exception as error:  # a damaged file can fail anywhere in the parsers
        raise UserError(f"{path} is damaged or no weights file: {first_line(error)}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not named weights.")
    return content


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        header = (file.metadata() or {}).get("cmtmae")
    state = load_file(path)
    return {"state_dict": state, "meta": {"cmtmae": json.loads(header)}} if header else state


def _read_torch(path: Path) -> Any:
    refuse_torchscript(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
            if archive.testzip():
                raise ValueError("a checksum does not match")
    return load_safely(path)


def refuse_torchscript(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise UserError(
                    f"{path} is a TorchScript program, as OpenAI's own CLIP files are, and is not "
                    "run.\nName the same weights as ViT-B-16:openai, or give a downloaded copy of "
                    "openai/clip-vit-base-patch16 as a folder; likewise for other sizes."
                )


def is_found_in(checkpoint: Path, folder: str | Path) -> bool:
    """By its name and place alone."""
    named = re.fullmatch(rf"({'|'.join(SERIES)})_\d+\.pth", checkpoint.name)
    return bool(named) and checkpoint.parent == Path(folder)


def series_in(folder: Path, series: str) -> list[Path]:
    """The files `SERIES_N.pth`, newest first."""
    found = (path for path in folder.glob(f"{series}_*.pth") if is_found_in(path, folder))
    return sorted(found, key=lambda path: int(path.stem.rpartition("_")[2]), reverse=True)


def _all_series(folder: Path) -> list[list[Path]]:
    found = [series_in(folder, series) for series in SERIES]
    if (pointer := folder / "last_checkpoint").is_file():  # CheckpointHook may save elsewhere
        last = Path(pointer.read_text().strip())
        last = folder / last.name if (folder / last.name).is_file() else last
        if last.is_file() and not any(last in series for series in found):
            found.append([last])
    return found


def checkpoints_in(folder: Path) -> list[Path]:
    return [path for series in _all_series(folder) for path in series]


def read_checkpoint(source: Path, resumable: bool = False) -> Checkpoint:
    """A checkpoint file, or the newest whole one in a work folder.

    Args:
        resumable: In a folder, pass over those that were saved without the optimiser.
    """
    checkpoint = _newest_whole(source, resumable) if source.is_dir() else _read(source)
    if not checkpoint.run:
        raise UserError(
            f"{checkpoint.path} is not a checkpoint of cmtmae_mm. "
            "Give a .pth file of pre-training, or the work folder that holds it."
        )
    check_version(checkpoint.run["format_version"], checkpoint.path)
    return checkpoint


def read_pretraining(source: Path, resumable: bool = False) -> Checkpoint:
    """As `read_checkpoint`, for a whole pre-training model."""
    checkpoint = read_checkpoint(source, resumable)
    if "model" not in checkpoint.run:
        raise UserError(
            f"{checkpoint.path} is not a pre-training checkpoint: it holds no decoder. "
            "Give a .pth file of pre-training, or the work folder that holds it."
        )
    return checkpoint


def _read(path: Path) -> Checkpoint:
    return Checkpoint(path, read_weights_file(path))


def _whole(series: list[Path], resumable: bool) -> Iterator[Checkpoint]:
    for path in series:
        try:
            checkpoint = _read(path)
        except UserError as error:
            warn(f"{error} Trying the checkpoint before it.")
        else:
            if "optimizer" in checkpoint.content or not resumable:
                yield checkpoint


def _newest_whole(folder: Path, resumable: bool) -> Checkpoint:
    for stage in (folder, folder / "stage2", folder / "stage1"):
        newest = (next(_whole(series, resumable), None) for series in _all_series(stage))
        if found := [checkpoint for checkpoint in newest if checkpoint]:
            return max(found, key=lambda checkpoint: checkpoint.step)
    raise UserError(
        f"{folder} holds no whole checkpoint{' with an optimiser' * resumable}. "
        "Restore one, or train it afresh."
    )
