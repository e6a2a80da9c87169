"""From an encoder and labels to a model file and its report. It resumes."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmengine.utils import to_2tuple

from cmtmae_mm.auto.finetuning.labelled import Labelled, read_labelled
from cmtmae_mm.auto.finetuning.plan import Request, place_in, plan
from cmtmae_mm.auto.finetuning.results import describe, score_and_report
from cmtmae_mm.auto.request import (
    absolute,
    as_flags,
    as_list,
    as_source,
    check_numbers,
    read_record,
)
from cmtmae_mm.compat.installs import require
from cmtmae_mm.downstream.predictor import SCOPES
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.hooks.finetune import BEST_FILE
from cmtmae_mm.engine.launch import train as run_config
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.weights.atomic import atomic_write, write_text
from cmtmae_mm.weights.checkpoints import checkpoints_in
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.model_file import MODEL_FILE

REQUEST_FILE, SCORES_FILE, CONFIG_FILE = "finetune.json", "scores.json", "config.py"
WRITTEN = ("labels", "training", CONFIG_FILE, SCORES_FILE, "report.html", MODEL_FILE)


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
    exclude: Sequence[str] | None = None,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Does what `cmtmae finetune` does, and returns what its `--json` prints."""
    check_choice("The task", task, SCOPES)
    require(SCOPES[task])
    size = None if image_size is None else list(to_2tuple(image_size))
    sources = as_source(encoder), absolute(train), absolute(val) if val else None
    request = Request(
        task,
        *sources,
        epochs,
        batch_size,
        size,
        devices,
        seed,
        *map(as_list, (exclude, bands, range)),
    )
    check_numbers(request)
    folder = Path(absolute(work_dir))
    _refuse_other_contents(folder)
    with locked(folder):
        if (folder / MODEL_FILE).exists() or checkpoints_in(folder / "training"):
            _continue(request, folder)
        else:
            _begin(request, folder)
    figures = read_record(folder / SCORES_FILE)
    files = f"Model:  {folder / MODEL_FILE}", f"Report: {folder / 'report.html'}"
    print("", describe(figures), "", *files, sep="\n")
    return figures


def _refuse_other_contents(folder: Path) -> None:
    taken = [name for name in (*WRITTEN, "request.json") if (folder / name).exists()]
    if taken and not (folder / REQUEST_FILE).exists():
        raise UserError(f"{folder} holds a {taken[0]} of its own. Choose another --work-dir.")


def _begin(request: Request, folder: Path) -> None:
    """Until something has been saved, nothing can be lost and the settings may change."""
    start = read_encoder(request.encoder).spec
    before = read_record(folder / REQUEST_FILE) if (folder / REQUEST_FILE).exists() else {}
    write_text(folder / REQUEST_FILE, json.dumps(before))  # the masks are about to be written
    try:
        labels = _labels(request, folder)
        config, summary = plan(request, start, labels)
    except UserError:
        if not before:
            shutil.rmtree(folder / "labels", ignore_errors=True)
            (folder / REQUEST_FILE).unlink()
        raise
    record = asdict(request) | {"labels": labels.fingerprint()}
    if record == before and (folder / CONFIG_FILE).exists():  # it may have been edited
        config = load_config(folder / CONFIG_FILE)
    print(summary, f"{'Config':<9} {folder / CONFIG_FILE}", sep="\n", flush=True)
    (folder / CONFIG_FILE).unlink(missing_ok=True)
    write_text(folder / REQUEST_FILE, json.dumps(record, indent=1))
    _run(config, labels, request.devices, folder)


def _continue(request: Request, folder: Path) -> None:
    before = read_record(folder / REQUEST_FILE)
    fingerprint = before.pop("labels", None)
    check_unchanged(as_flags(before), as_flags(asdict(request)), folder)
    labels = _labels(request, folder)
    check_unchanged({"label_list": fingerprint}, {"label_list": labels.fingerprint()}, folder)
    if (folder / MODEL_FILE).exists():
        print("This run is already finished.")
    else:
        print(f"Resuming the run in {folder}", flush=True)
        _run(load_config(folder / CONFIG_FILE), labels, request.devices, folder)


def _labels(request: Request, folder: Path) -> Labelled:
    sources = Path(request.train), Path(request.val) if request.val else None
    return read_labelled(request.task, *sources, request.seed, request.exclude, folder / "labels")


def _run(config: Config, labels: Labelled, devices: int, folder: Path) -> None:
    labels.write(folder / "labels")
    place_in(folder, config)
    write_text(folder / CONFIG_FILE, config.pretty_text)
    with DefaultScope.overwrite_default_scope(config.default_scope):  # restores the caller's
        run_config(folder / CONFIG_FILE, devices)
    figures = score_and_report(folder / "training", labels, folder / "report.html")
    write_text(folder / SCORES_FILE, json.dumps(figures, indent=1))
    with atomic_write(folder / MODEL_FILE) as partial:
        shutil.copyfile(folder / "training" / BEST_FILE, partial)
    for path in (*checkpoints_in(folder / "training"), folder / "training" / BEST_FILE):
        path.unlink()
