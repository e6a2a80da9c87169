"""From a folder of images to an encoder: both stages, resumable."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from mmengine.config import Config
from mmengine.utils import to_2tuple

from cmtmae_mm.auto.plan import plan
from cmtmae_mm.auto.request import Request, absolute, as_flags, as_source, read_record
from cmtmae_mm.auto.verdict import Verdict, judge
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import train
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.viz.report import add_verdict
from cmtmae_mm.weights.atomic import atomic_write, write_text
from cmtmae_mm.weights.checkpoints import checkpoints_in
from cmtmae_mm.weights.encoder_file import ENCODER_FILE

REQUEST_FILE, VERDICT_FILE = "request.json", "verdict.json"
CARRY_OVER = " With --init, it can start from this one's weights."


def pretrain(
    images: str | Path | None,
    work_dir: str | Path,
    *,
    model: str | None = None,
    recipe: str | None = None,
    teacher: str | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    image_size: int | Sequence[int] | None = None,
    val: str | Path | None = None,
    init: str | Path | None = None,
    devices: int = 1,
    seed: int = 0,
) -> Path:
    """Does what `cmtmae pretrain` does, and returns the encoder file's path.

    `images=None` takes the sample photos. Bad input raises `UserError`.
    """
    request = Request(
        images=None if images is None else absolute(images),
        model=model,
        recipe=recipe,
        teacher=teacher,
        epochs=epochs,
        batch_size=batch_size,
        image_size=None if image_size is None else list(to_2tuple(image_size)),
        val=None if val is None else absolute(val),
        init=None if init is None else as_source(init),
        devices=devices,
        seed=seed,
    )
    folder = Path(work_dir).expanduser().resolve()
    encoder = folder / ENCODER_FILE
    results = f"Encoder: {encoder}\nReport:  {folder / 'report.html'}"
    with locked(folder):
        if _holds_a_run(folder):
            saved = read_record(folder / REQUEST_FILE)
            request = replace(request, recipe=request.recipe or saved["recipe"])
            check_unchanged(as_flags(saved), as_flags(asdict(request)), folder, CARRY_OVER)
            if encoder.exists():
                print("This run is already finished.", *verdict_of(folder).lines, results, sep="\n")
                return encoder
            print(f"Resuming the run in {folder}")
            stages = [load_config(folder / f"stage{stage}.py") for stage in (1, 2)]
        else:
            stages, summary, chosen = plan(request, folder)
            request = replace(request, recipe=chosen)
            print(summary, flush=True)
            (folder / VERDICT_FILE).unlink(missing_ok=True)
            write_text(folder / REQUEST_FILE, json.dumps(asdict(request), indent=1))
        for stage, config in enumerate(stages, 1):
            _save_in(folder, config, stage)
        if not checkpoints_in(folder / "stage2"):
            train(folder / "stage1.py", devices)
        train(folder / "stage2.py", devices)
        shutil.rmtree(folder / "teacher_store", ignore_errors=True)
        verdict = verdict_of(folder)
        write_text(folder / VERDICT_FILE, json.dumps(verdict._asdict(), indent=1))
        add_verdict(folder / "report.html", verdict.lines)
        with atomic_write(encoder) as partial:
            shutil.copyfile(folder / "stage2" / ENCODER_FILE, partial)
    print("", *verdict.lines, results, sep="\n")
    return encoder


def verdict_of(folder: Path) -> Verdict:
    """Of a work folder whose stage 2 has ended. It is measured unless it was saved."""
    if (file := folder / VERDICT_FILE).exists():
        return Verdict(**read_record(file))
    request = read_record(folder / REQUEST_FILE)
    return judge(folder, load_config(folder / "stage1.py"), request["init"], request["val"])


def _holds_a_run(folder: Path) -> bool:
    """Until something has been saved, nothing can be lost and the settings may change."""
    saved = (folder / ENCODER_FILE).exists() or any(
        checkpoints_in(folder / stage) for stage in ("stage1", "stage2")
    )
    if (saved and not (folder / REQUEST_FILE).exists()) or (folder / "finetune.json").exists():
        raise UserError(f"{folder} holds the results of another run. Choose another --work-dir.")
    return saved


def _save_in(folder: Path, config: Config, stage: int) -> None:
    config.work_dir = str(folder / f"stage{stage}")
    config.default_hooks.monitor.report = str(folder / "report.html")
    if stage == 2:
        config.pop("stage1_from", None)  # where the first release wrote it
        config.model.stage1_from = str(folder / "stage1")
    write_text(folder / f"stage{stage}.py", config.pretty_text)
