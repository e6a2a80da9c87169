"""The work folder of `finetune`."""

import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cmtmae_mm.data.digests import digest_of, digest_of_state
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.engine.work_folder import WorkFolder
from cmtmae_mm.errors import UserError
from cmtmae_mm.finetuning.labelled import Labelled, read_labelled
from cmtmae_mm.finetuning.plan import Plan, plan
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.finetuning.run import CONFIG_FILE, REPORT_FILE, SCORES_FILE, Run
from cmtmae_mm.labels.samples import Known, Sample
from cmtmae_mm.labels.trained import NO_PHOTOS, TrainedPhotos
from cmtmae_mm.migrations import upgraded_finetune_record
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import read_json, write_json
from cmtmae_mm.weights.model_file import MODEL_FILE, find_model
from cmtmae_mm.weights.starts import read_start

# In the record, beside the request: what its names stood for.
FACTS = ("labels", "photo_contents", "encoder_weights", "teacher_weights", "unlabelled_photos")
# There too: the training photos of the start and the teacher, whose files may be gone on resuming.
TRAINED_BEFORE = "trained_before"
TAUGHT_FOLDERS = ("labels-only", "teacher", "taught", "adapted", "adapted-teacher")


class FinetuneFolder(WorkFolder[FinetuneRequest]):
    command, result = "finetune", MODEL_FILE
    runs = ("training", *(f"{name}/training" for name in TAUGHT_FOLDERS))
    written = ("labels", "training", CONFIG_FILE, SCORES_FILE, REPORT_FILE)

    def has_begun(self) -> bool:
        return super().has_begun() or (self.path / TAUGHT_FOLDERS[0] / MODEL_FILE).exists()

    @property
    def first_run(self) -> Run:
        return self.run_in(self.path, self.request.encoder)

    def run_in(self, path: Path, *learns_from: str) -> Run:
        return Run(path, self.request, self.path / "labels/masks", learns_from)

    def compare(self, saved: dict[str, Any]) -> None:
        saved = upgraded_finetune_record(saved)
        facts = {name: saved.pop(name) for name in FACTS if name in saved}
        trained_before = saved.pop(TRAINED_BEFORE)
        keeps_saved_labels = saved.pop("keeps_saved_labels")
        self.check_request(saved)
        if keeps_saved_labels:
            self._compare_or_keep_labels(facts)
            return
        found = self._read_labels(TrainedPhotos.unpacked(trained_before)) | self.read_inputs()
        check_unchanged(facts, facts | found, self.path)

    def read_inputs(self) -> dict[str, str]:
        """Reads what the run needs besides its labels, and returns the FACTS of that."""
        return weights_fact("encoder_weights", self.request.encoder)

    def plan(self) -> Plan:
        return plan(self.request, self.labels, self.first_run.masks)

    def begin(self) -> None:
        before, run = read_json(self.record) if self.record.exists() else {}, self.first_run
        if self.request.unlabelled and not before.get("unlabelled"):
            self.refuse_taken([self.path / name for name in TAUGHT_FOLDERS])
        write_json(self.record, before)  # the masks are about to be written
        try:
            trained_before = self._trained_before()
            record = asdict(self.request) | self._read_labels(trained_before) | self.read_inputs()
            record[TRAINED_BEFORE] = trained_before.packed()
            config, epoch, summary = self.plan()
        except UserError:
            if not before:
                shutil.rmtree(self.path / "labels", ignore_errors=True)
                self.record.unlink()
            raise
        if record == before and run.config.exists():  # it may have been edited
            config = load_config(run.config)
        print(summary, f"{'Config':<9} {run.config}", sep="\n", flush=True)
        run.config.unlink(missing_ok=True)
        write_json(self.record, record)
        run.save(config, epoch)

    def resume(self) -> None:
        self.first_run.take_up()

    def finish(self) -> None:
        self.first_run.train()
        self.first_run.finish(self.labels)

    def _trained_before(self) -> TrainedPhotos:
        return TrainedPhotos.of_sources([self.request.encoder, self.request.teacher])

    def _read_labels(self, trained_before: TrainedPhotos) -> dict[str, str]:
        """Reads and splits the labels, and returns their FACTS."""
        self.labels = read_labelled(self.request, self.path / "labels", trained_before)
        return {"labels": self.labels.fingerprint(), "photo_contents": self.labels.contents()}

    def _compare_or_keep_labels(self, facts: dict[str, str]) -> None:
        """Where the labels now read otherwise, the run goes on with its own copy of them."""
        found: dict[str, str] = {}
        with suppress(UserError):
            found = self._read_labels(NO_PHOTOS)
        if not found or found["labels"] != facts.get("labels"):
            self.labels, found = self._saved_labels(), {}
        found |= self.read_inputs()
        check_unchanged(facts, {name: found.get(name, facts[name]) for name in facts}, self.path)
        classes = self.labels.classes
        trained = self._trained_before() | TrainedPhotos.of_samples(self.labels.train, classes)
        new = trained.new_among(self.labels.val, classes)
        if count := len(self.labels.val) - len(new):
            warn(f"Left out {count:,} of this run's validation photos, which were trained on.")
        self.labels = self.labels._replace(val=new)

    def _saved_labels(self) -> Labelled:
        """The run's own copy of its labels, if the photos are still the same."""
        saved = Labelled.read(self.first_run.path / "labels", self.first_run.masks)
        samples = [*saved.train, *saved.val]
        for name, digest in {(sample["img_path"], sample.get("digest")) for sample in samples}:
            if not Path(name).is_file() or digest not in (None, digest_of(Path(name))):
                raise UserError(
                    f"Cannot resume {self.path}: {name} is gone or has changed.\n"
                    "Restore that, or start a new run in another --work-dir."
                )
        warn("The labels now read otherwise than when this run began. It keeps its own copy.")
        known = Known(saved.classes, load_config(self.first_run.config).get("mask_values"))
        saved = saved._replace(mask_values=known.mask_values)
        if not any("window" in sample for sample in samples):
            return saved
        # The copy holds tiles, and whole photos are needed.
        whole = read_labelled(self.request, self.path / "labels", known=known)
        by_path = {sample["img_path"]: sample for sample in (*whole.train, *whole.val)}

        def photos_of(tiles: list[Sample]) -> list[Sample]:
            paths = dict.fromkeys(tile["img_path"] for tile in tiles)
            return [by_path[path] for path in paths if path in by_path]

        return saved._replace(train=photos_of(saved.train), val=photos_of(saved.val))


def weights_fact(name: str, source: str | None) -> dict[str, str]:
    """Of a local file or folder. One that is gone is not needed to resume."""
    if not source or not Path(source).exists():
        return {}
    return {name: digest_of_state((find_model(source) or read_start(source)).state)}
