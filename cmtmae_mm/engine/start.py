"""Which checkpoint a run starts from, and whether it may write into its work folder."""

from pathlib import Path

from mmengine.config import Config

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.checkpoints import Checkpoint, checkpoints_in
from cmtmae_mm.weights.config_text import parse_config


def last_saved(folder: Path) -> str | None:
    """Returns the checkpoint that mmengine saved last, or else the folder if it holds any.

    The highest number may be that of an earlier run in the same folder.
    """
    pointer = folder / "last_checkpoint"
    if not pointer.is_file():
        return str(folder) if checkpoints_in(folder) else None
    named = pointer.read_text().strip()
    moved = folder / Path(named).name
    return str(moved) if moved.is_file() else named


def stage1_source(config: Config, in_model: str | None) -> str | None:
    """Returns where stage 2 starts from. The config's top-level key wins over the model's."""
    return config.get("stage1_from") or in_model


def belongs_to(checkpoint: str | None, folder: Path) -> bool:
    """Whether the file is in the work folder, or where that folder's run saves its checkpoints."""
    if not checkpoint:
        return False
    path = Path(checkpoint).resolve()
    places = {folder, *(saved.parent for saved in checkpoints_in(folder))}
    return any(place.resolve() in (path, path.parent) for place in places)


def check_nothing_overwritten(folder: Path, start: str | None, resumes: bool) -> None:
    """Only the run that wrote a folder's checkpoints may go on writing there."""
    if checkpoints_in(folder) and not (resumes and belongs_to(start, folder)):
        raise UserError(
            f"{folder} holds an earlier run. Add --resume without a file to go on with it, or "
            "choose another --work-dir."
        )


def check_began_from(load_from: str, latest: Checkpoint) -> None:
    """A work folder's progress takes the place of `load_from` only if the run began with that."""
    saved_config = parse_config(latest.meta.get("cfg", ""))
    if saved_config.get("load_from") != load_from:
        raise UserError(
            f"{latest.path.parent} holds an earlier run, so load_from={load_from} would be "
            "ignored.\nChoose another --work-dir, or add --resume to go on with that run."
        )
