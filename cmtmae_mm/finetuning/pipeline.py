"""From an encoder and labels to a model file and its report. It resumes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cmtmae_mm.compat.installs import require
from cmtmae_mm.data.sources.gather import Images
from cmtmae_mm.finetuning.folder import FinetuneFolder
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.finetuning.run import REPORT_FILE, SCORES_FILE
from cmtmae_mm.finetuning.teaching import TeachingFolder
from cmtmae_mm.finetuning.verdict import describe_verdict
from cmtmae_mm.runtime.files import read_json
from cmtmae_mm.serve.tables import describe
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.tasks.tiles import Tile
from cmtmae_mm.weights.model_file import MODEL_FILE


def finetune(
    task: str,
    encoder: str | Path,
    train: str | Path,
    val: str | Path | None = None,
    *,
    work_dir: str | Path,
    epochs: int | None = None,
    batch_size: int | None = None,
    image_size: int | Sequence[int] | None = None,
    devices: int = 1,
    seed: int = 0,
    flip: bool = True,
    multi_label: bool = False,
    tile: Tile = None,
    unlabelled: Images | None = None,
    teacher: str | Path | None = None,
    exclude: Sequence[str] | None = None,
    bands: Sequence[int] | str | None = None,
    range: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Does what `cmtmae finetune` does, and returns what its `--json` prints."""
    val = val or None  # an empty name would mean the current folder
    request = FinetuneRequest.of(locals())
    request.check()
    require(TASKS[task].scope)
    (folder := (TeachingFolder if request.unlabelled else FinetuneFolder)(work_dir, request)).run()
    figures = read_json(folder.path / SCORES_FILE)
    files = f"Model:  {folder.path / MODEL_FILE}", f"Report: {folder.path / REPORT_FILE}"
    print("", describe(figures), *describe_verdict(figures), "", *files, sep="\n")
    return figures
