"""Which checkpoint a run starts from, and whether it may write into its work folder."""

from pathlib import Path

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.checkpoints import Checkpoint, checkpoints_in
from cmtmae_mm.weights.config_text import parse_config


def last_saved(folder: Path) -> str | None:
    """The checkpoint that mmengine saved last, or else the folder if it holds any.

    The highest number may be that of an earlier run in the same folder.
    """
    checkpoints = checkpoints_in(folder)
    pointer = folder / "last_checkpoint"
    if not pointer.is_file():
        return str(folder) if checkpoints else None
    named = pointer.read_text().strip()
    moved = folder / Path(named).name
    return str(moved) if moved.is_file() else named


def belongs_to(checkpoint: str | None, folder: Path) -> bool:
    """Whether the file is in the work folder, or where that folder's run saves its checkpoints."""
    if not checkpoint:
        return False
    places = {folder, *(path.parent for path in checkpoints_in(folder))}
    given = Path(checkpoint).resolve()
    return any(place.resolve() in (given, given.parent) for place in places)


def check_nothing_overwritten(folder: Path, start: str | None, resumes: bool) -> None:
    """Only the run that wrote a folder's checkpoints may go on writing there."""
    if checkpoints_in(folder) and not (resumes and belongs_to(start, folder)):
        raise UserError(
            f"{folder} holds an earlier run. Add --resume without a file to go on with it, or "
            "choose another --work-dir."
        )


def check_began_from(load_from: str, latest: Checkpoint) -> None:
    """A work folder's progress takes the place of `load_from` only if the run began with that."""
    if parse_config(latest.meta.get("cfg", "")).get("load_from") != load_from:
        raise UserError(
            f"{latest.path.parent} holds an earlier run, so load_from={load_from} would be "
            "ignored.\nChoose another --work-dir, or add --resume to go on with that run."
        )
