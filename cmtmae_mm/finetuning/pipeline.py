"""`cmtmae finetune`: from an encoder and labels to a model file and its report. It resumes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cmtmae_mm.compat.installs import require
from cmtmae_mm.data.sources.gather import Images
from cmtmae_mm.finetuning.folder import FinetuneFolder
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.finetuning.teaching import TeachingFolder
from cmtmae_mm.finetuning.verdict import describe_verdict
from cmtmae_mm.image_options import BandsOption, RangeOption, TileOption
from cmtmae_mm.runtime.files import read_json
from cmtmae_mm.serve.evaluate import SCORES_FILE
from cmtmae_mm.serve.tables import describe_scores
from cmtmae_mm.viz.page import REPORT_FILE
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
    tile: TileOption = None,
    unlabelled: Images | None = None,
    teacher: str | Path | None = None,
    exclude: Sequence[str] | None = None,
    bands: BandsOption = None,
    range: RangeOption = None,
) -> dict[str, Any]:
    """Does what `cmtmae finetune` does, and returns what its `--json` prints."""
    arguments = {
        "task": task,
        "encoder": encoder,
        "train": train,
        "val": val or None,  # an empty name would mean the current folder
        "epochs": epochs,
        "batch_size": batch_size,
        "image_size": image_size,
        "devices": devices,
        "seed": seed,
        "flip": flip,
        "multi_label": multi_label,
        "tile": tile,
        "unlabelled": unlabelled,
        "teacher": teacher,
        "exclude": exclude,
        "bands": bands,
        "range": range,
    }
    request = FinetuneRequest.of(arguments)
    request.check()
    require(request.task_class.scope)

    folder_class = TeachingFolder if request.unlabelled else FinetuneFolder
    folder = folder_class(work_dir, request)
    folder.run()

    figures = read_json(folder.path / SCORES_FILE)
    headings = request.task_class.headings
    print("", describe_scores(figures, headings), *describe_verdict(figures, headings), sep="\n")
    print(f"\nModel:  {folder.path / MODEL_FILE}\nReport: {folder.path / REPORT_FILE}")
    return figures
