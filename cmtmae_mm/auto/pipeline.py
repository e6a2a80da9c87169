"""From a folder of images to an encoder: both stages, resumable."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from mmengine.config import Config
from mmengine.utils import to_2tuple

from cmtmae_mm.auto.plan import plan
from cmtmae_mm.auto.request import (
    Request,
    absolute,
    as_flags,
    as_list,
    as_source,
    check_devices,
    read_record,
)
from cmtmae_mm.auto.verdict import Verdict, judge
from cmtmae_mm.data.sources.gather import Images, as_paths
from cmtmae_mm.data.sources.listing import LISTING_FILE
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import train
from cmtmae_mm.engine.micro_batches import LIMIT_FILE
from cmtmae_mm.engine.settings import check_unchanged, split_batch
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.viz.report import add_verdict
from cmtmae_mm.weights.atomic import write_text
from cmtmae_mm.weights.checkpoints import checkpoints_in, read_weights_file
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights

REQUEST_FILE, VERDICT_FILE = "request.json", "verdict.json"
WRITTEN = ("stage1.py", "stage2.py", "report.html", "finetune.json", VERDICT_FILE, LISTING_FILE)
PLAN_MARK = ".planned"  # a digest of the two configs as they were first written
DROP_EDITS = " To drop your edits instead, delete stage1.py and stage2.py."
CARRY_OVER = " With --init, it can start from this one's weights."


def pretrain(
    images: Images | None,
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
    exclude: Sequence[str] | None = None,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    precision: str = "auto",
    compile: bool = True,
    store_gib: float | None = None,
) -> Path:
    """Does what `cmtmae pretrain` does, and returns the encoder file's path.

    `images=None` takes the sample photos. Bad input raises `UserError`.
    """
    sources = [] if images is None else list(map(absolute, as_paths(images)))
    request = Request(
        images=sources if len(sources) > 1 else next(iter(sources), None),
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
        exclude=as_list(exclude),
        bands=as_list(bands),
        range=as_list(range),
        precision=None if precision == "auto" else precision,
        store_gib=store_gib,
    )
    folder = Path(work_dir).expanduser().resolve()
    encoder = folder / ENCODER_FILE
    results = f"Encoder: {encoder}\nReport:  {folder / 'report.html'}"
    with locked(folder):
        is_new = not (begun := _holds_a_run(folder)) and not _was_edited(folder)
        if not is_new:
            saved = read_record(folder / REQUEST_FILE)
            request = replace(request, recipe=request.recipe or saved["recipe"])
            hint = CARRY_OVER if begun else DROP_EDITS
            free = {"store_gib": store_gib, "devices": devices}  # which may change
            check_unchanged(as_flags(saved | free), as_flags(asdict(request)), folder, hint)
            if _is_whole(encoder):
                print("This run is already finished.", *verdict_of(folder).lines, results, sep="\n")
                return encoder
            check_devices(devices)
            print(f"Resuming the run in {folder}" if begun else "Keeping the edited configs.")
            stages = [load_config(folder / f"stage{stage}.py") for stage in (1, 2)]
        else:
            stages, summary, chosen, listing = plan(request, folder)
            request = replace(request, recipe=chosen)
            print(summary, flush=True)
            (folder / "stage1" / LIMIT_FILE).unlink(missing_ok=True)
            write_text(folder / REQUEST_FILE, json.dumps(asdict(request), indent=1))
            for name in (VERDICT_FILE, LISTING_FILE):
                (folder / name).unlink(missing_ok=True)
            if listing:
                listing.save(folder / LISTING_FILE)
            del listing  # each stage reads it
            (folder / PLAN_MARK).unlink(missing_ok=True)
        for stage, config in enumerate(stages, 1):
            if store_gib and not is_new:
                _set_budget(config, store_gib, folder / f"stage{stage}")
            if not compile:
                config.model.compile_blocks = False
            _save_in(folder, config, stage)
        if not (folder / PLAN_MARK).exists():
            write_text(folder / PLAN_MARK, _digest(folder))
        if not checkpoints_in(folder / "stage2"):
            train(folder / "stage1.py", devices, _same_batch(stages[0], folder, devices))
        train(folder / "stage2.py", devices, _same_batch(stages[1], folder, devices))
        shutil.rmtree(folder / "teacher_store", ignore_errors=True)
        verdict = verdict_of(folder)
        write_text(folder / VERDICT_FILE, json.dumps(verdict._asdict(), indent=1))
        add_verdict(folder / "report.html", verdict.lines)
        spec, state = read_encoder(folder / "stage2")
        reading = replace(spec.reading, fit=verdict.fit)
        write_encoder(encoder, EncoderWeights(replace(spec, reading=reading), state))
    print("", *verdict.lines, results, sep="\n")
    return encoder


def verdict_of(folder: Path) -> Verdict:
    """Of a work folder whose stage 2 has ended. It is measured unless it was saved."""
    if (file := folder / VERDICT_FILE).exists():
        return Verdict(**read_record(file))
    request = read_record(folder / REQUEST_FILE)
    return judge(
        folder,
        load_config(folder / "stage1.py"),
        request["init"],
        request["val"],
        request.get("exclude"),
    )


def _is_whole(encoder: Path) -> bool:
    try:
        return encoder.exists() and bool(read_weights_file(encoder))
    except UserError as error:
        warn(f"{error} It is written again.")
        return False


def _holds_a_run(folder: Path) -> bool:
    """Until something has been saved, nothing can be lost and the settings may change."""
    saved = (folder / ENCODER_FILE).exists() or any(
        checkpoints_in(folder / stage) for stage in ("stage1", "stage2")
    )
    taken = saved or any((folder / name).exists() for name in WRITTEN)
    if taken and not (folder / REQUEST_FILE).exists():
        raise UserError(f"{folder} holds the results of another run. Choose another --work-dir.")
    return saved


def _same_batch(config: Config, folder: Path, devices: int) -> dict[str, int]:
    """The saved configs divide the batch among the devices that the run was planned for."""
    if devices == (planned := read_record(folder / REQUEST_FILE)["devices"]):
        return {}
    size = config.train_dataloader.batch_size
    images = planned * size * config.optim_wrapper.get("accumulative_counts", 1)
    if not (options := split_batch(images, devices, size)):
        raise UserError(f"The run takes {images} images a step, which --devices must divide.")
    warn(f"The run was planned for {planned} devices. It goes on with {devices}, at its batch.")
    return options


def _set_budget(config: Config, gib: float, stage: Path) -> None:
    if not (store := config.train_cfg.get("store")):
        raise UserError("--store-gib has no use in this run, which has no rolling store.")
    if not checkpoints_in(stage):
        store.gib = gib
    elif store.get("gib") != gib:
        warn(f"{stage} has begun, so it keeps its store of {store.get('gib')} GiB.")


def _was_edited(folder: Path) -> bool:
    files = [folder / name for name in (PLAN_MARK, "stage1.py", "stage2.py")]
    return all(map(Path.exists, files)) and files[0].read_text() != _digest(folder)


def _digest(folder: Path) -> str:
    texts = b"".join((folder / f"stage{stage}.py").read_bytes() for stage in (1, 2))
    return hashlib.sha256(texts).hexdigest()


def _save_in(folder: Path, config: Config, stage: int) -> None:
    config.work_dir = str(folder / f"stage{stage}")
    config.default_hooks.monitor.report = str(folder / "report.html")
    if (folder / LISTING_FILE).exists():
        config.train_dataloader.dataset.listing = str(folder / LISTING_FILE)
    if stage == 2:
        config.pop("stage1_from", None)  # where the first release wrote it
        config.model.stage1_from = str(folder / "stage1")
    write_text(folder / f"stage{stage}.py", config.pretty_text)
