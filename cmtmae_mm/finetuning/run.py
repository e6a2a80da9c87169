"""One model's training, in a folder that then holds the model, its scores and its report."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.registry import DefaultScope
from torch import Tensor

from cmtmae_mm.compat.text_files import config_text
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import train
from cmtmae_mm.finetuning.configure import place_in
from cmtmae_mm.finetuning.hooks import HISTORY_FILE, LAST_FILE
from cmtmae_mm.finetuning.labelled import Labelled
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.trained import NO_PHOTOS, TrainedPhotos
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import atomic_write, read_json, write_json, write_text
from cmtmae_mm.serve.evaluate import evaluation_of
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.serve.tables import describe
from cmtmae_mm.tasks import KINDS
from cmtmae_mm.tasks.classify import SMOOTHING
from cmtmae_mm.tasks.recipe import FLIP
from cmtmae_mm.viz.task_report import TaskReport, write_task_report
from cmtmae_mm.weights.checkpoints import checkpoints_in
from cmtmae_mm.weights.model_file import MODEL_FILE, read_model

FEWEST_JUDGED = 20


class Scored(NamedTuple):
    figures: dict[str, Any]
    resampled: list[float]  # of the first figure
    milliseconds: float | None


def score_and_report(predictor: Predictor, labels: Labelled, report: Path, flips: bool) -> Scored:
    file = predictor.saved.source.with_name(HISTORY_FILE)
    history = json.loads(file.read_bytes()) if file.exists() else []
    scored = Scored({predictor.task.first_figure(): None, "per_class": {}, "error": None}, [], None)
    content = TaskReport("", [], [])
    if labels.val:
        figures, resampled, milliseconds, content = evaluation_of(predictor, labels.val)
        scored = Scored(figures, resampled.tolist(), milliseconds)
    if flips and history and (fact := _at_chance(content.confusion, labels, history[-1]["loss"])):
        warn(f"{fact} If the classes are mirror images, as left and right are, add --no-flip.")
    text = describe(scored.figures)
    write_task_report(report, content._replace(scores=text, notes=labels.notes, history=history))
    return scored


def _at_chance(confusion: Tensor | None, labels: Labelled, loss: float) -> str | None:
    counts = Counter(n for sample in labels.train if isinstance(n := sample.get("gt_label"), int))
    classes = len(labels.classes)
    if len(counts) > 1:
        guessing = _least_loss([counts[label] / len(labels.train) for label in range(classes)])
        knowing = _least_loss([label == 0 for label in range(classes)])
        if loss > knowing + 0.9 * (guessing - knowing):
            return "Training ended at chance."
    if confusion is None:
        return None
    own = confusion[: len(labels.classes), : len(labels.classes)]
    swapped, right = own + own.T, own.diagonal() + own.diagonal()[:, None]
    pairs = ((3 * swapped > 2 * right) & (swapped + right >= FEWEST_JUDGED)).triu(1).nonzero()
    names = [labels.classes[label] for label in pairs[:1].flatten()]
    return f"The model cannot tell {names[0]} from {names[1]}." if names else None


def _least_loss(shares: Sequence[float]) -> float:
    """Of one answer for labels in these shares: the entropy of their smoothed mean."""
    smoothed = [(1 - SMOOTHING) * share + SMOOTHING / len(shares) for share in shares]
    return -sum(share * math.log(share) for share in smoothed)


SCORES_FILE, CONFIG_FILE, REPORT_FILE = "scores.json", "config.py", "report.html"
SCORED_FILE = "training/scored.json"


@dataclass
class Run:
    path: Path
    request: FinetuneRequest
    masks: Path  # the folder of the converted ones
    learns_from: tuple[str, ...]  # its start and any teacher, whose training photos it inherits

    @property
    def model(self) -> Path:
        return self.path / MODEL_FILE

    @property
    def config(self) -> Path:
        return self.path / CONFIG_FILE

    @property
    def last(self) -> Path:
        return self.path / "training" / LAST_FILE

    def save(self, config: Config, epoch: Labelled) -> None:
        self._write(config, epoch._replace(inherited=TrainedPhotos.of_sources(self.learns_from)))

    def take_up(self) -> None:
        """Takes up the saved config and samples, in a work folder that may have moved."""
        config, epoch = load_config(self.config), Labelled.read(self.path / "labels", self.masks)
        if epoch.inherited == NO_PHOTOS:  # the saved labels may not record them
            self.save(config, epoch)
        else:
            self._write(config, epoch)

    def _write(self, config: Config, epoch: Labelled) -> None:
        epoch.write(self.path / "labels")
        place_in(self.path, config)
        write_text(self.config, config_text(config))

    def train(self) -> None:
        with DefaultScope.overwrite_default_scope(KINDS[self.request.kind].scope):  # for the run
            train(self.config, self.request.devices)

    def finish(self, labels: Labelled) -> None:
        predictor = Predictor(read_model(self.last), trusted=True).on_device()
        flips = FLIP in load_config(self.config).train_dataloader.dataset.pipeline
        self.keep(score_and_report(predictor, labels, self.path / REPORT_FILE, flips))
        copy_file(self.last, self.model)
        for path in (*checkpoints_in(self.last.parent), self.last):
            path.unlink()

    def keep(self, scored: Scored) -> None:
        write_json(self.path / SCORED_FILE, scored._asdict())
        write_json(self.path / SCORES_FILE, scored.figures)

    def scored(self) -> Scored:
        return Scored(**read_json(self.path / SCORED_FILE))


def copy_file(source: Path, target: Path) -> None:
    with atomic_write(target) as partial:
        shutil.copyfile(source, partial)
