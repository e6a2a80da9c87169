"""The one reader of checkpoints, encoder files and model files. docs/formats.md describes them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cmtmae_mm import migrations
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.tensor_files import read_weights_file

SERIES = ("step", "epoch", "iter")  # ours, and the two of mmengine's CheckpointHook
GIVE_PRETRAINING = "Give a .pth file of pre-training, or the work folder that holds it."


@dataclass(frozen=True)
class Record:
    """What this package saves beside the tensors. What a file lacks is empty."""

    encoder: EncoderSpec
    task: dict[str, Any] = field(default_factory=dict)  # of a model file
    model: dict[str, Any] = field(default_factory=dict)  # of pre-training, under any runner
    teacher: dict[str, str] | None = None
    teachers: dict[str, dict[str, str]] = field(default_factory=dict)  # the further ones
    settings: dict[str, Any] = field(default_factory=dict)  # the rest is `PretrainRunner`'s
    defaults: dict[str, Any] = field(default_factory=dict)  # as they were when the run began
    steps: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    damaged: dict[int, str] = field(default_factory=dict)
    window_encoder: keys.State = field(default_factory=dict)
    has_simple_crops: bool = False  # as `ImageFiles` has; such a run saved no list of its images

    @classmethod
    def of(cls, stored: dict[str, Any], source: object) -> "Record":
        stored = migrations.upgraded_record(stored, source)
        encoder = EncoderSpec.of(stored["encoder"])
        trained_on = stored.get("task", {}).get("trained_on") or encoder.trained_on
        return replace(cls(**stored), encoder=replace(encoder, trained_on=trained_on))


def new_record(encoder: EncoderSpec, **more: Any) -> dict[str, Any]:
    """A `Record` as the plain data that a file holds."""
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
        """What `StrictRunner` records of it, if anything."""
        return migrations.upgraded_settings(self.meta.get("batch", {}))

    @property
    def state(self) -> keys.State:
        """Without DDP's prefix."""
        state = self.content.get("state_dict", self.content.get("model", self.content))
        return keys.under("module.", state) or state

    @property
    def stored_record(self) -> dict[str, Any] | None:
        """Our runner's, or else the one that the model or its backbone left in its state."""
        modules = getattr(self.content.get("state_dict", self.content), "_metadata", {})
        places = (self.meta, modules.get("", {}), modules.get("backbone", {}))
        return next((place["cmtmae"] for place in places if "cmtmae" in place), None)

    @cached_property
    def record(self) -> Record:
        if self.stored_record is None:
            raise UserError(f"{self.path} is not a checkpoint of cmtmae_mm. {GIVE_PRETRAINING}")
        return Record.of(self.stored_record, self.path)

    def pretraining(self) -> "Checkpoint":
        """Itself, if it holds a whole pre-training model."""
        if not self.record.model:
            raise UserError(
                f"{self.path} is not a pre-training checkpoint: it holds no decoder. "
                + GIVE_PRETRAINING
            )
        return self


def read_checkpoint(source: Path, resumable: bool = False) -> Checkpoint:
    """A file, or the newest whole checkpoint in a work folder.

    Args:
        resumable: In a folder, pass over those that were saved without the optimiser.
    """
    if not source.is_dir():
        return Checkpoint(source, read_weights_file(source))
    for stage in (source, source / "stage2", source / "stage1"):
        newest = (next(_whole(series, resumable), None) for series in _all_series(stage))
        if found := [checkpoint for checkpoint in newest if checkpoint]:
            return max(found, key=lambda checkpoint: checkpoint.step)
    if (source / "finetune.json").exists():
        raise UserError(
            f"The `finetune` run in {source} is unfinished. Run its command again to finish it.\n"
            "Its latest weights, if it has scored an epoch, are training/last.safetensors."
        )
    raise UserError(
        f"{source} holds no whole checkpoint{' with an optimiser' * resumable}. "
        "Restore one, or train it afresh."
    )


def read_pretraining(source: Path) -> Checkpoint:
    """As `read_checkpoint`, for a whole pre-training model."""
    return read_checkpoint(source).pretraining()


def _whole(series: list[Path], resumable: bool) -> Iterator[Checkpoint]:
    for path in series:
        try:
            checkpoint = Checkpoint(path, read_weights_file(path))
        except UserError as error:
            warn(f"{error} Trying the checkpoint before it.")
        else:
            if "optimizer" in checkpoint.content or not resumable:
                yield checkpoint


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
