"""The one reader of checkpoints, encoder files and model files. docs/formats.md describes them."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cmtmae_mm import migrations
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import RECORDS
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.tensor_files import read_weights_file

# A folder's checkpoints are named SERIES_N.pth: ours by step, and mmengine's by epoch or iter.
SERIES = ("step", "epoch", "iter")
GIVE_PRETRAINING = "Give a .pth file of pre-training, or the work folder that holds it."


@dataclass(frozen=True)
class Record:
    """What this package saves beside the tensors. What a file lacks is empty."""

    encoder: EncoderSpec

    # Saved in a model file.
    task: dict[str, Any] = field(default_factory=dict)

    # Saved by pre-training, under any runner.
    model: dict[str, Any] = field(default_factory=dict)
    teacher: dict[str, str] | None = None
    teachers: dict[str, dict[str, str]] = field(default_factory=dict)  # the further ones

    # Saved by `PretrainRunner`.
    settings: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # as they were when the run began
    steps: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    damaged: dict[int, str] = field(default_factory=dict)
    window_encoder: keys.State = field(default_factory=dict)  # the rolling store's
    has_simple_crops: bool = False  # as `ImageFiles` has; such a run saved no list of its images

    @classmethod
    def of(cls, stored: dict[str, Any], source: object) -> "Record":
        """Reads the plain data that a file holds. `source` names the file in messages."""
        values = migrations.upgraded_record(stored, source)
        encoder = EncoderSpec.of(values.pop("encoder"))
        trained_on = values.get("task", {}).get("trained_on") or encoder.trained_on
        return cls(encoder=replace(encoder, trained_on=trained_on), **values)


def new_record(encoder: EncoderSpec, **more: Any) -> dict[str, Any]:
    """Returns a `Record` as the plain data that a file holds."""
    return {"format_version": migrations.FORMAT_VERSION, "encoder": encoder.as_stored(), **more}


@dataclass(frozen=True)
class Checkpoint:
    """Any file of weights, ours or another project's."""

    path: Path
    content: dict[str, Any]  # in mmengine's layout, or bare tensors

    @property
    def meta(self) -> dict[str, Any]:
        return self.content.get("meta", {})

    @property
    def step(self) -> int:
        return self.meta.get("iter", 0)

    @property
    def progress(self) -> float:
        """The share of the stage that was done. Another runner's file counts as finished."""
        return self.step / self.record.steps if self.record.steps else 1.0

    @property
    def batch(self) -> dict[str, int]:
        """The batch settings that `StrictRunner` saved, if any."""
        return migrations.upgraded_settings(self.meta.get("batch", {}))

    @property
    def state(self) -> keys.State:
        """The model's tensors, named without DDP's prefix."""
        state = self.content.get("state_dict", self.content.get("model", self.content))
        return keys.under("module.", state) or state

    @property
    def stored_record(self) -> dict[str, Any] | None:
        """The record that our runner saved, or else the model or its backbone in its state."""
        state = self.content.get("state_dict", self.content)
        by_module = getattr(state, "_metadata", {})
        for metadata in (self.meta, by_module.get("", {}), by_module.get("backbone", {})):
            if "cmtmae" in metadata:
                return metadata["cmtmae"]
        return None

    @cached_property
    def record(self) -> Record:
        if self.stored_record is None:
            raise UserError(f"{self.path} is not a checkpoint of cmtmae_mm. {GIVE_PRETRAINING}")
        return Record.of(self.stored_record, self.path)

    def pretraining(self) -> "Checkpoint":
        """Returns itself, and refuses a file that holds less than a whole pre-training model."""
        if not self.record.model:
            raise UserError(
                f"{self.path} is not a pre-training checkpoint: it holds no decoder. "
                + GIVE_PRETRAINING
            )
        return self


def read_pretraining(source: Path) -> Checkpoint:
    """Reads a checkpoint that must hold a whole pre-training model."""
    return read_checkpoint(source).pretraining()


def read_checkpoint(source: Path, resumable: bool = False) -> Checkpoint:
    """Reads a file, or the newest whole checkpoint in a work folder.

    Args:
        resumable: In a folder, pass over those that were saved without the optimiser.
    """
    if not source.is_dir():
        return Checkpoint(source, read_weights_file(source))
    for folder in (source, source / "stage2", source / "stage1"):
        newest_by_series = [_read_first_whole(series, resumable) for series in _all_series(folder)]
        candidates = [checkpoint for checkpoint in newest_by_series if checkpoint]
        if candidates:
            return max(candidates, key=lambda checkpoint: checkpoint.step)
    if (source / RECORDS["finetune"]).exists():
        raise UserError(
            f"The `finetune` run in {source} is unfinished. Run its command again to finish it.\n"
            "Its latest weights, if it has scored an epoch, are training/last.safetensors."
        )
    wanted = "whole checkpoint with an optimiser" if resumable else "whole checkpoint"
    raise UserError(f"{source} holds no {wanted}. Restore one, or train it afresh.")


def _read_first_whole(paths: list[Path], resumable: bool) -> Checkpoint | None:
    for path in paths:
        try:
            content = read_weights_file(path)
        except UserError as error:
            warn(f"{error} Trying the checkpoint before it.")
            continue
        if "optimizer" in content or not resumable:
            return Checkpoint(path, content)
    return None


def checkpoints_in(folder: Path) -> list[Path]:
    return [path for series in _all_series(folder) for path in series]


def _all_series(folder: Path) -> list[list[Path]]:
    all_series = [series_in(folder, name) for name in SERIES]
    last = _last_checkpoint(folder)
    if last and not any(last in series for series in all_series):
        all_series.append([last])
    return all_series


def _last_checkpoint(folder: Path) -> Path | None:
    """Follows the pointer of mmengine's CheckpointHook, which may have saved elsewhere."""
    pointer = folder / "last_checkpoint"
    if not pointer.is_file():
        return None
    saved_as = Path(pointer.read_text().strip())
    for path in (folder / saved_as.name, saved_as):  # the folder may have been moved
        if path.is_file():
            return path
    return None


def series_in(folder: Path, series: str) -> list[Path]:
    """Returns the files `SERIES_N.pth`, newest first."""
    paths = [path for path in folder.glob(f"{series}_*.pth") if is_found_in(path, folder)]
    return sorted(paths, key=lambda path: int(path.stem.rpartition("_")[2]), reverse=True)


def is_found_in(checkpoint: Path, folder: str | Path) -> bool:
    """Whether its name and place make the file part of one of the folder's series."""
    is_of_series = re.fullmatch(rf"({'|'.join(SERIES)})_\d+\.pth", checkpoint.name) is not None
    return is_of_series and checkpoint.parent == Path(folder)
