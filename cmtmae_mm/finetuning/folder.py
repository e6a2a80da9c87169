"""The work folder of `finetune`."""

import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cmtmae_mm.data.decode import digest_of
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.engine.work_folder import WorkFolder
from cmtmae_mm.errors import UserError
from cmtmae_mm.finetuning.labelled import TrainValLabels, read_labelled
from cmtmae_mm.finetuning.plan import RunPlan, plan_run
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.finetuning.run import CONFIG_FILE, Run
from cmtmae_mm.labels.samples import ModelClasses, Sample
from cmtmae_mm.labels.trained import NO_PHOTOS, TrainedPhotos
from cmtmae_mm.migrations import upgraded_finetune_record
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import read_json, write_json
from cmtmae_mm.serve.evaluate import SCORES_FILE
from cmtmae_mm.viz.page import REPORT_FILE
from cmtmae_mm.weights.model_file import MODEL_FILE, find_model
from cmtmae_mm.weights.starts import read_start
from cmtmae_mm.weights.tensor_files import digest_of_state

# In the record, beside the request: digests of what its names stood for.
FACTS = ("labels", "photo_contents", "encoder_weights", "teacher_weights", "unlabelled_photos")
# There too: the training photos of the start and the teacher, whose files may be gone on resuming.
TRAINED_BEFORE = "trained_before"

# With --unlabelled, each model has a folder of its own.
LABELS_ONLY_FOLDER = "labels-only"
TEACHER_FOLDER = "teacher"
TAUGHT_FOLDER = "taught"
ADAPTED_ENCODER_FOLDER = "adapted"
ADAPTED_TEACHER_FOLDER = "adapted-teacher"
TEACHING_FOLDERS = (
    LABELS_ONLY_FOLDER,
    TEACHER_FOLDER,
    TAUGHT_FOLDER,
    ADAPTED_ENCODER_FOLDER,
    ADAPTED_TEACHER_FOLDER,
)


class FinetuneFolder(WorkFolder[FinetuneRequest]):
    command = "finetune"
    result = MODEL_FILE
    runs = ("training", *(f"{name}/training" for name in TEACHING_FOLDERS))
    written = ("labels", "training", CONFIG_FILE, SCORES_FILE, REPORT_FILE)

    labels: TrainValLabels  # once `begin` or `compare` has read them

    @property
    def masks(self) -> Path:
        return self.path / "labels/masks"

    @property
    def first_run(self) -> Run:
        return self.run_in(self.path, self.request.encoder)

    def run_in(self, path: Path, *learns_from: str) -> Run:
        return Run(path, self.request, self.masks, learns_from)

    def has_begun(self) -> bool:
        return super().has_begun() or (self.path / LABELS_ONLY_FOLDER / MODEL_FILE).exists()

    def begin(self) -> None:
        earlier = read_json(self.record) if self.record.exists() else {}
        if self.request.unlabelled and not earlier.get("unlabelled"):
            self.refuse_taken([self.path / name for name in TEACHING_FOLDERS])
        write_json(self.record, earlier)  # marks the folder as ours, before any mask is written
        try:
            trained_before = self._trained_before()
            record = asdict(self.request) | self._read_labels(trained_before) | self.read_inputs()
            record[TRAINED_BEFORE] = trained_before.packed()
            plan = self.plan()
        except UserError:
            if not earlier:
                shutil.rmtree(self.path / "labels", ignore_errors=True)
                self.record.unlink()
            raise

        run = self.first_run
        may_be_edited = record == earlier and run.config.exists()
        config = load_config(run.config) if may_be_edited else plan.config
        print(plan.describe(), f"{'Config':<9} {run.config}", sep="\n", flush=True)
        if may_be_edited:
            print("That config exists, so any edits to it win over the lines above.")
        run.config.unlink(missing_ok=True)  # it must never lie beside another request's record
        write_json(self.record, record)
        run.save(config, plan.epoch_samples)

    def compare(self, saved: dict[str, Any]) -> None:
        saved = upgraded_finetune_record(saved)
        facts = {name: saved.pop(name) for name in FACTS if name in saved}
        trained_before = TrainedPhotos.unpacked(saved.pop(TRAINED_BEFORE))
        keeps_saved_labels = saved.pop("keeps_saved_labels")
        self.check_request(saved)
        if keeps_saved_labels:
            self._compare_or_keep_labels(facts)
        else:
            now = self._read_labels(trained_before) | self.read_inputs()
            check_unchanged(facts, facts | now, self.path)

    def resume(self) -> None:
        self.first_run.take_up()

    def finish(self) -> None:
        self.first_run.train()
        self.first_run.finish(self.labels)

    def read_inputs(self) -> dict[str, str]:
        """Reads what the run needs besides its labels, and returns the FACTS of that."""
        return weights_fact("encoder_weights", self.request.encoder)

    def plan(self) -> RunPlan:
        """Plans the first run."""
        return plan_run(self.request, self.labels, self.masks)

    def _trained_before(self) -> TrainedPhotos:
        return TrainedPhotos.of_sources([self.request.encoder, self.request.teacher])

    def _read_labels(self, trained_before: TrainedPhotos) -> dict[str, str]:
        """Reads and splits the labels, and returns their FACTS."""
        self.labels = read_labelled(self.request, self.path / "labels", trained_before)
        return {"labels": self.labels.fingerprint(), "photo_contents": self.labels.contents()}

    # For a record that lets the run keep its saved labels.

    def _compare_or_keep_labels(self, facts: dict[str, str]) -> None:
        """Where the labels now read otherwise, the run goes on with its own copy of them."""
        now: dict[str, str] = {}
        with suppress(UserError):
            now = self._read_labels(NO_PHOTOS)
        if not now or now["labels"] != facts.get("labels"):
            self.labels = self._saved_labels()
            now = {}
        now |= self.read_inputs()
        check_unchanged(facts, {name: now.get(name, facts[name]) for name in facts}, self.path)
        self._score_only_new_photos()

    def _saved_labels(self) -> TrainValLabels:
        """Returns the run's own copy of its labels, if the photos are still the same."""
        saved = TrainValLabels.read(self.first_run.path / "labels", self.masks)
        digests = {sample["img_path"]: sample.get("digest") for sample in saved.samples}
        for name, digest in digests.items():
            if not Path(name).is_file() or digest not in (None, digest_of(Path(name))):
                raise UserError(
                    f"Cannot resume {self.path}: {name} is gone or has changed.\n"
                    "Restore that, or start a new run in another --work-dir."
                )
        warn("The labels now read otherwise than when this run began. It keeps its own copy.")
        saved = saved._replace(mask_values=load_config(self.first_run.config).get("mask_values"))
        holds_tiles = any("window" in sample for sample in saved.samples)
        return self._as_whole_photos(saved) if holds_tiles else saved

    def _as_whole_photos(self, tiled: TrainValLabels) -> TrainValLabels:
        known = ModelClasses(tiled.classes, tiled.mask_values)
        whole = read_labelled(self.request, self.path / "labels", known=known)
        by_path = {sample["img_path"]: sample for sample in whole.samples}

        def photos_of(tiles: list[Sample]) -> list[Sample]:
            paths = dict.fromkeys(tile["img_path"] for tile in tiles)
            return [by_path[path] for path in paths if path in by_path]

        return tiled._replace(train=photos_of(tiled.train), val=photos_of(tiled.val))

    def _score_only_new_photos(self) -> None:
        labels = self.labels
        trained = self._trained_before() | TrainedPhotos.of_samples(labels.train, labels.classes)
        new = trained.new_among(labels.val, labels.classes)
        if len(new) < len(labels.val):
            count = len(labels.val) - len(new)
            warn(f"Left out {count:,} of this run's validation photos, which were trained on.")
        self.labels = labels._replace(val=new)


def weights_fact(name: str, source: str | None) -> dict[str, str]:
    """Returns the digest of local weights. Those that are gone are not needed to resume."""
    if not source or not Path(source).exists():
        return {}
    weights = find_model(source) or read_start(source)
    return {name: digest_of_state(weights.state)}
