"""The work folder of `finetune`."""

import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cmtmae_mm.auto.finetuning.labelled import Labelled, read_labelled
from cmtmae_mm.auto.finetuning.plan import Plan, plan
from cmtmae_mm.auto.finetuning.run import CONFIG_FILE, REPORT_FILE, SCORES_FILE, Run
from cmtmae_mm.auto.request import FinetuneRequest
from cmtmae_mm.auto.work_folder import WorkFolder, read_json, write_json
from cmtmae_mm.data.digests import digest_of_state
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.model_file import MODEL_FILE, find_model
from cmtmae_mm.weights.starts import read_start

# In the record, beside the request: what its names stood for.
FACTS = ("labels", "photo_contents", "encoder_weights", "teacher_weights", "unlabelled_photos")
TAUGHT_FOLDERS = ("labels-only", "teacher", "taught", "adapted", "adapted-teacher")


class FinetuneFolder(WorkFolder[FinetuneRequest]):
    command, result = "finetune", MODEL_FILE
    runs = ("training", *(f"{name}/training" for name in TAUGHT_FOLDERS))
    written = ("labels", "training", CONFIG_FILE, SCORES_FILE, REPORT_FILE)

    def has_begun(self) -> bool:
        return super().has_begun() or (self.path / TAUGHT_FOLDERS[0] / MODEL_FILE).exists()

    @property
    def first_run(self) -> Run:
        return self.run_in(self.path)

    def run_in(self, path: Path) -> Run:
        return Run(path, self.request, self.path / "labels/masks")

    def compare(self, saved: dict[str, Any]) -> None:
        facts = {name: saved.pop(name) for name in FACTS if name in saved}
        self.check_request(saved)
        if "photo_contents" in facts:
            check_unchanged(facts, facts | self.read_inputs(), self.path)
            return
        with suppress(UserError):  # 0.1.0 began this run, and read some labels in another way
            if self.read_inputs()["labels"] == facts.get("labels"):
                return
        warn("The labels now read otherwise than when this run began. It keeps its own copy.")
        self.labels = Labelled.read(self.path / "labels", self.first_run.masks)

    def read_inputs(self) -> dict[str, str]:
        """Returns their FACTS."""
        self.labels = read_labelled(self.request, self.path / "labels")
        facts = {"labels": self.labels.fingerprint(), "photo_contents": self.labels.contents()}
        return facts | weights_fact("encoder_weights", self.request.encoder)

    def plan(self) -> Plan:
        return plan(self.request, self.labels, self.first_run.masks)

    def begin(self) -> None:
        before, run = read_json(self.record) if self.record.exists() else {}, self.first_run
        if self.request.unlabelled and not before.get("unlabelled"):
            self.refuse_taken([self.path / name for name in TAUGHT_FOLDERS])
        write_json(self.record, before)  # the masks are about to be written
        try:
            record = asdict(self.request) | self.read_inputs()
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


def weights_fact(name: str, source: str | None) -> dict[str, str]:
    """Of a local file or folder. One that is gone is not needed to resume."""
    if not source or not Path(source).exists():
        return {}
    return {name: digest_of_state((find_model(source) or read_start(source)).state)}
