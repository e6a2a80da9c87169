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
from cmtmae_mm.engine.start import stage1_source
from cmtmae_mm.engine.work_folder import WorkFolder
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.trained import TrainedPhotos
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.request import PretrainRequest, recorded_teacher
from cmtmae_mm.pretraining.verdict import Verdict, judge
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.devices import check_devices
from cmtmae_mm.runtime.files import RECORDS, read_json, write_json, write_text
from cmtmae_mm.viz.page import REPORT_FILE, add_verdict
from cmtmae_mm.weights.checkpoints import checkpoints_in, read_checkpoint
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights

VERDICT_FILE = "verdict.json"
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
    request = PretrainRequest.of(
        {
            "images": images,
            "model": model,
            "recipe": recipe,
            "teacher": teacher,
            "epochs": epochs,
            "batch_size": batch_size,
            "image_size": image_size,
            "val": val,
            "init": init,
            "devices": devices,
            "seed": seed,
            "exclude": exclude,
            "bands": bands,
            "range": range,
            "precision": precision,
            "store_gib": store_gib,
        }
    )
    folder = PretrainFolder(work_dir, request, compile)
    folder.run()
    encoder = folder.path / ENCODER_FILE
    verdict = verdict_of(folder.path)
    print()
    print("\n".join(verdict.lines))
    print(f"Encoder: {encoder}")
    print(f"Report:  {folder.path / REPORT_FILE}")
    return encoder


def verdict_of(folder: Path) -> Verdict:
    """Returns the saved verdict on a work folder whose stage 2 has ended, or else measures it."""
    saved = folder / VERDICT_FILE
    if saved.exists():
        return Verdict(**read_json(saved))
    request = read_json(folder / RECORDS["pretrain"])
    stage1 = load_config(folder / "stage1.py")
    return judge(folder, stage1, request["init"], request["val"], request.get("exclude"))


class PretrainFolder(WorkFolder[PretrainRequest]):
    """The work folder of `pretrain`. Each stage has a config there, and a folder of that name."""

    command = "pretrain"
    result = ENCODER_FILE
    runs = ("stage1", "stage2")
    written = ("stage1.py", "stage2.py", REPORT_FILE, VERDICT_FILE, LISTING_FILE)

    def __init__(self, path: str | Path, request: PretrainRequest, compile: bool) -> None:
        super().__init__(path, request)
        self.may_compile = compile
        self.config_files = [self.path / f"{stage}.py" for stage in self.runs]

    def has_begun(self) -> bool:
        return self._has_trained() or self._has_edited_configs()

    def is_finished(self) -> bool:
        if not super().is_finished():
            return False
        try:
            return bool(read_checkpoint(self.path / ENCODER_FILE).content)
        except UserError as error:
            warn(f"{error} It is written again.")
            return False

    def compare(self, saved: dict[str, Any]) -> None:
        request = self.request
        request.recipe = request.recipe or saved["recipe"]
        free_to_change = {"store_gib": request.store_gib, "devices": request.devices}
        hint = CARRY_OVER if self._has_trained() else DROP_EDITS
        teacher = {"teacher": recorded_teacher(saved["teacher"])}
        self.check_request(saved | teacher | free_to_change, hint)

    def begin(self) -> None:
        planned = plan(self.request, self.path)
        print(planned.summary, flush=True)
        self.request.recipe = planned.recipe
        write_json(self.record, asdict(self.request))
        for stale in (VERDICT_FILE, LISTING_FILE, PLAN_MARK, f"stage1/{LIMIT_FILE}"):
            (self.path / stale).unlink(missing_ok=True)
        if planned.listing:
            planned.listing.save(self.path / LISTING_FILE)
        self._save_configs(planned.stages)

    def resume(self) -> None:
        check_devices(self.request.devices)
        if not self._has_trained():
            print("Keeping the edited configs.")
        stages = [load_config(file) for file in self.config_files]
        self._check_paths_unedited(stages)
        if self.request.store_gib:
            for stage, config in zip(self.runs, stages, strict=True):
                _resize_store(config, self.request.store_gib, self.path / stage)
        self._save_configs(stages)

    def finish(self) -> None:
        stage1, stage2 = self.config_files
        if not checkpoints_in(self.path / "stage2"):
            self._train(stage1)
        self._train(stage2)
        shutil.rmtree(self.path / "teacher_store", ignore_errors=True)
        verdict = verdict_of(self.path)
        write_json(self.path / VERDICT_FILE, verdict._asdict())
        add_verdict(self.path / REPORT_FILE, verdict.lines)
        self._write_encoder(verdict.fit)

    def _has_trained(self) -> bool:
        return super().has_begun()

    def _has_edited_configs(self) -> bool:
        mark = self.path / PLAN_MARK
        is_planned = all(file.exists() for file in (mark, *self.config_files))
        return is_planned and mark.read_text() != self._digest_of_configs()

    def _digest_of_configs(self) -> str:
        content = b"".join(file.read_bytes() for file in self.config_files)
        return hashlib.sha256(content).hexdigest()

    def _check_paths_unedited(self, stages: list[Config]) -> None:
        """Refuses edits that `_save_configs` would undo. The folder may have been moved."""
        first, second = stages
        stage1 = stage1_source(second, second.model.get("stage1_from")) or ""
        names = [Path(path).name for path in (first.work_dir, second.work_dir, stage1)]
        if names != [*self.runs, self.runs[0]]:
            raise UserError(
                f"`pretrain` keeps both stages in {self.path}, but a config there has another "
                "work_dir or stage1_from. Undo that edit, or run the configs with `cmtmae train`."
            )

    def _save_configs(self, stages: list[Config]) -> None:
        """Writes both configs, with their paths leading into this folder."""
        stages[1].pop("stage1_from", None)  # it would win over the model's
        stages[1].model.stage1_from = str(self.path / "stage1")
        for file, config in zip(self.config_files, stages, strict=True):
            config.work_dir = str(file.with_suffix(""))
            config.default_hooks.monitor.report = str(self.path / REPORT_FILE)
            if (self.path / LISTING_FILE).exists():
                config.train_dataloader.dataset.listing = str(self.path / LISTING_FILE)
            if not self.may_compile:
                config.model.compile_blocks = False
            write_text(file, config_text(config))
        if not (self.path / PLAN_MARK).exists():
            write_text(self.path / PLAN_MARK, self._digest_of_configs())

    def _train(self, config_file: Path) -> None:
        train(config_file, self.request.devices, self._options_for_same_batch(config_file))

    def _options_for_same_batch(self, config_file: Path) -> dict[str, int]:
        """Returns the options that split the planned batch among the present devices."""
        devices = self.request.devices
        planned_devices = read_json(self.record)["devices"]
        if devices == planned_devices:
            return {}
        config = load_config(config_file)
        micro_batch = config.train_dataloader.batch_size
        batch = planned_devices * micro_batch * config.optim_wrapper.get("accumulative_counts", 1)
        options = split_batch(batch, devices, micro_batch)
        if not options:
            raise UserError(f"The run takes {batch} images a step, which --devices must divide.")
        warn(
            f"The run was planned for {planned_devices} devices. It goes on with {devices}, "
            "at its batch."
        )
        return options

    def _write_encoder(self, fit: str | None) -> None:
        """Writes stage 2's encoder, with its better fit and the labelled photos that it knows."""
        spec, state = read_encoder(self.path / "stage2")
        trained_on = TrainedPhotos.unpacked(spec.trained_on)
        trained_on |= TrainedPhotos.of_sources([self.request.init, self.request.teacher])
        spec = replace(spec, reading=replace(spec.reading, fit=fit), trained_on=trained_on.packed())
        write_encoder(self.path / ENCODER_FILE, EncoderWeights(spec, state))


def _resize_store(config: Config, gib: float, stage_folder: Path) -> None:
    store = config.train_cfg.get("store")
    if not store:
        raise UserError("--store-gib has no use in this run, which has no rolling store.")
    if not checkpoints_in(stage_folder):
        store.gib = gib
    elif store.get("gib") != gib:
        warn(f"{stage_folder} has begun, so it keeps its store of {store.get('gib')} GiB.")
