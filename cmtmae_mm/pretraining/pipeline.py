"""From a folder of images to an encoder: both stages, resumable."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmtmae_mm.compat.text_files import config_text
from cmtmae_mm.data.sources.gather import Images
from cmtmae_mm.data.sources.listing import LISTING_FILE
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import train
from cmtmae_mm.engine.micro_batches import LIMIT_FILE
from cmtmae_mm.engine.settings import split_batch
from cmtmae_mm.engine.work_folder import RECORDS, WorkFolder
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.trained import TrainedPhotos
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.pretraining.verdict import Verdict, judge
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.devices import check_devices
from cmtmae_mm.runtime.files import read_json, write_json, write_text
from cmtmae_mm.viz.report import add_verdict
from cmtmae_mm.weights.checkpoints import checkpoints_in, read_checkpoint
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights

VERDICT_FILE, REPORT_FILE = "verdict.json", "report.html"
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
    bands: Sequence[int] | str | None = None,
    range: Sequence[float] | None = None,
    precision: str = "auto",
    compile: bool = True,
    store_gib: float | None = None,
) -> Path:
    """Does what `cmtmae pretrain` does, and returns the encoder file's path.

    `images=None` takes the sample photos. Bad input raises `UserError`.
    """
    folder = PretrainFolder(work_dir, PretrainRequest.of(locals()), compile)
    folder.run()
    encoder, report = folder.path / ENCODER_FILE, folder.path / REPORT_FILE
    print("", *verdict_of(folder.path).lines, f"Encoder: {encoder}", f"Report:  {report}", sep="\n")
    return encoder


def verdict_of(folder: Path) -> Verdict:
    """Of a work folder whose stage 2 has ended. It is measured unless it was saved."""
    if (file := folder / VERDICT_FILE).exists():
        return Verdict(**read_json(file))
    request, first = read_json(folder / RECORDS["pretrain"]), load_config(folder / "stage1.py")
    return judge(folder, first, request["init"], request["val"], request.get("exclude"))


class PretrainFolder(WorkFolder[PretrainRequest]):
    command, result, runs = "pretrain", ENCODER_FILE, ("stage1", "stage2")
    written = ("stage1.py", "stage2.py", REPORT_FILE, VERDICT_FILE, LISTING_FILE)

    def __init__(self, path: str | Path, request: PretrainRequest, compile: bool) -> None:
        super().__init__(path, request)
        self.compile, self.configs = compile, [self.path / f"{run}.py" for run in self.runs]

    def has_begun(self) -> bool:
        """Edited configs count too."""
        mark = self.path / PLAN_MARK
        is_planned = all(map(Path.exists, (mark, *self.configs)))
        return super().has_begun() or (is_planned and mark.read_text() != self._digest())

    def is_finished(self) -> bool:
        try:
            return super().is_finished() and bool(read_checkpoint(self.path / ENCODER_FILE).content)
        except UserError as error:
            warn(f"{error} It is written again.")
            return False

    def compare(self, saved: dict[str, Any]) -> None:
        request = self.request
        request.recipe = request.recipe or saved["recipe"]
        free = {"store_gib": request.store_gib, "devices": request.devices}  # which may change
        self.check_request(saved | free, CARRY_OVER if super().has_begun() else DROP_EDITS)

    def begin(self) -> None:
        stages, summary, self.request.recipe, listing = plan(self.request, self.path)
        print(summary, flush=True)
        write_json(self.record, asdict(self.request))
        for name in (VERDICT_FILE, LISTING_FILE, PLAN_MARK, f"stage1/{LIMIT_FILE}"):
            (self.path / name).unlink(missing_ok=True)
        if listing:
            listing.save(self.path / LISTING_FILE)
        self._save(stages)

    def resume(self) -> None:
        check_devices(self.request.devices)
        if not super().has_begun():
            print("Keeping the edited configs.")
        stages = list(map(load_config, self.configs))
        for run, config in zip(self.runs, stages, strict=True):
            if self.request.store_gib:
                _set_budget(config, self.request.store_gib, self.path / run)
        self._save(stages)

    def finish(self) -> None:
        for config in self.configs[bool(checkpoints_in(self.path / "stage2")) :]:
            train(config, self.request.devices, self._same_batch(config))
        shutil.rmtree(self.path / "teacher_store", ignore_errors=True)
        verdict = verdict_of(self.path)
        write_json(self.path / VERDICT_FILE, verdict._asdict())
        add_verdict(self.path / REPORT_FILE, verdict.lines)
        spec, state = read_encoder(self.path / "stage2")
        trained = TrainedPhotos.unpacked(spec.trained_on)
        trained |= TrainedPhotos.of_sources([self.request.init, self.request.teacher])
        reading = replace(spec.reading, fit=verdict.fit)
        spec = replace(spec, reading=reading, trained_on=trained.packed())
        write_encoder(self.path / ENCODER_FILE, EncoderWeights(spec, state))

    def _save(self, stages: list[Config]) -> None:
        stages[1].pop("stage1_from", None)  # it would win over the model's
        stages[1].model.stage1_from = str(self.path / "stage1")
        for file, config in zip(self.configs, stages, strict=True):
            config.work_dir = str(file.with_suffix(""))
            config.default_hooks.monitor.report = str(self.path / REPORT_FILE)
            if (self.path / LISTING_FILE).exists():
                config.train_dataloader.dataset.listing = str(self.path / LISTING_FILE)
            if not self.compile:
                config.model.compile_blocks = False
            write_text(file, config_text(config))
        if not (self.path / PLAN_MARK).exists():
            write_text(self.path / PLAN_MARK, self._digest())

    def _digest(self) -> str:
        return hashlib.sha256(b"".join(map(Path.read_bytes, self.configs))).hexdigest()

    def _same_batch(self, file: Path) -> dict[str, int]:
        """The saved configs divide the batch among the devices that the run was planned for."""
        if (devices := self.request.devices) == (planned := read_json(self.record)["devices"]):
            return {}
        size = (config := load_config(file)).train_dataloader.batch_size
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
