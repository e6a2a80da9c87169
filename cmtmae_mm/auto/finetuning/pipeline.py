"""From an encoder and labels to a model file and its report. It resumes."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope

from cmtmae_mm.auto.finetuning.labelled import Labelled, read_labelled
from cmtmae_mm.auto.finetuning.plan import place_in, plan
from cmtmae_mm.auto.finetuning.results import describe, score_and_report
from cmtmae_mm.auto.request import FinetuneRequest
from cmtmae_mm.auto.work_folder import WorkFolder, read_json, write_json
from cmtmae_mm.compat.installs import require
from cmtmae_mm.data.digests import digest_of_state
from cmtmae_mm.downstream.tasks import TASKS
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.hooks.finetune import BEST_FILE
from cmtmae_mm.engine.launch import train as run_config
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.atomic import atomic_write, write_text
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.model_file import MODEL_FILE

SCORES_FILE, CONFIG_FILE, REPORT_FILE = "scores.json", "config.py", "report.html"
FACTS = ("labels", "photo_contents", "encoder_weights")  # in the record, beside the request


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
    exclude: Sequence[str] | None = None,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Does what `cmtmae finetune` does, and returns what its `--json` prints."""
    val = val or None  # an empty name would mean the current folder
    request = FinetuneRequest.of(locals())
    check_choice("The task", task, TASKS)
    require(TASKS[task].scope)
    request.check()
    (folder := FinetuneFolder(work_dir, request)).run()
    figures = read_json(folder.path / SCORES_FILE)
    files = f"Model:  {folder.path / MODEL_FILE}", f"Report: {folder.path / REPORT_FILE}"
    print("", describe(figures), "", *files, sep="\n")
    return figures


class FinetuneFolder(WorkFolder[FinetuneRequest]):
    command, result, runs = "finetune", MODEL_FILE, ("training",)
    written = ("labels", "training", CONFIG_FILE, SCORES_FILE, REPORT_FILE)

    def compare(self, saved: dict[str, Any]) -> None:
        facts = {name: saved.pop(name) for name in FACTS if name in saved}
        self.check_request(saved)
        if "photo_contents" not in facts:
            self.labels = self._released_labels(facts.get("labels"))
            return
        self.labels = read_labelled(self.request, self.path / "labels")
        check_unchanged(facts, facts | self._facts(), self.path)

    def begin(self) -> None:
        start, file = read_encoder(self.request.encoder).spec, self.path / CONFIG_FILE
        before = read_json(self.record) if self.record.exists() else {}
        write_json(self.record, before)  # the masks are about to be written
        try:
            self.labels = read_labelled(self.request, self.path / "labels")
            config, summary = plan(self.request, start, self.labels)
        except UserError:
            if not before:
                shutil.rmtree(self.path / "labels", ignore_errors=True)
                self.record.unlink()
            raise
        record = asdict(self.request) | self._facts()
        if record == before and file.exists():  # it may have been edited
            config = load_config(file)
        print(summary, f"{'Config':<9} {file}", sep="\n", flush=True)
        file.unlink(missing_ok=True)
        write_json(self.record, record)
        self._save(config)

    def resume(self) -> None:
        self._save(load_config(self.path / CONFIG_FILE))

    def finish(self) -> None:
        training = self.path / "training"
        with DefaultScope.overwrite_default_scope(TASKS[self.request.task].scope):  # for the run
            run_config(self.path / CONFIG_FILE, self.request.devices)
        figures = score_and_report(
            training, self.labels, self.path / REPORT_FILE, self.request.flip
        )
        write_json(self.path / SCORES_FILE, figures)
        with atomic_write(self.path / MODEL_FILE) as partial:
            shutil.copyfile(training / BEST_FILE, partial)
        for path in (*self.checkpoints(), training / BEST_FILE):
            path.unlink()

    def _facts(self) -> dict[str, str]:
        """What the request's names stood for. An encoder that is gone is not needed to resume."""
        facts = {"labels": self.labels.fingerprint(), "photo_contents": self.labels.contents()}
        if Path(self.request.encoder).exists():
            facts["encoder_weights"] = digest_of_state(read_encoder(self.request.encoder).state)
        return facts

    def _released_labels(self, fingerprint: str | None) -> Labelled:
        """Of a run that 0.1.0 began, which read some labels in another way."""
        with suppress(UserError):
            labels = read_labelled(self.request, self.path / "labels")
            if labels.fingerprint() == fingerprint:
                return labels
        warn("The labels now read otherwise than when this run began. It keeps its own copy.")
        return Labelled.read(self.path / "labels")

    def _save(self, config: Config) -> None:
        self.labels.write(self.path / "labels")
        place_in(self.path, config)
        write_text(self.path / CONFIG_FILE, config.pretty_text)
