"""One model's training, in a folder that then holds the model, its scores and its report."""

import json
import shutil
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
from cmtmae_mm.finetuning.labelled import TrainValLabels
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.trained import NO_PHOTOS, TrainedPhotos
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.files import atomic_write, read_json, write_json, write_text
from cmtmae_mm.serve.evaluate import SCORES_FILE, evaluation_of
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.serve.tables import describe_scores
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.config_parts import FLIP
from cmtmae_mm.viz.page import REPORT_FILE
from cmtmae_mm.viz.task_report import TaskReport, write_task_report
from cmtmae_mm.weights.checkpoints import checkpoints_in
from cmtmae_mm.weights.model_file import MODEL_FILE, read_model

CONFIG_FILE = "config.py"
RESAMPLED_SCORES_FILE = "training/scored.json"
FEWEST_CONFUSED = 20  # cases of two classes, from which the model may be said to mix them


class RunScores(NamedTuple):
    figures: dict[str, Any]
    resampled: list[float]  # the main figure, in each resample of the photos
    milliseconds: float | None  # of the model, for each photo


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
        """The latest weights, which become the `model` once they are scored."""
        return self.path / "training" / LAST_FILE

    def save(self, config: Config, epoch_samples: TrainValLabels) -> None:
        self._write(
            config, epoch_samples._replace(inherited=TrainedPhotos.of_sources(self.learns_from))
        )

    def take_up(self) -> None:
        """Takes up the saved config and samples, in a work folder that may have moved."""
        config = load_config(self.config)
        epoch_samples = TrainValLabels.read(self.path / "labels", self.masks)
        if epoch_samples.inherited == NO_PHOTOS:  # the saved labels may not record them
            self.save(config, epoch_samples)
        else:
            self._write(config, epoch_samples)

    def _write(self, config: Config, epoch_samples: TrainValLabels) -> None:
        epoch_samples.write(self.path / "labels")
        place_in(self.path, config)
        write_text(self.config, config_text(config))

    def train(self) -> None:
        with DefaultScope.overwrite_default_scope(self.request.task_class.scope):
            train(self.config, self.request.devices)

    def finish(self, labels: TrainValLabels) -> None:
        """Scores the last weights, and keeps them instead of the checkpoints."""
        predictor = Predictor.of(read_model(self.last), trusted=True).on_device()
        was_mirrored = FLIP in load_config(self.config).train_dataloader.dataset.pipeline
        self.score(predictor, labels, was_mirrored)
        copy_file(self.last, self.model)
        for path in (*checkpoints_in(self.last.parent), self.last):
            path.unlink()

    def score(self, predictor: Predictor, labels: TrainValLabels, was_mirrored: bool) -> None:
        """Writes a model's scores on the validation photos, and its report."""
        task = predictor.task
        if labels.val:
            figures, resampled, milliseconds, report = evaluation_of(predictor, labels.val)
            scores = RunScores(figures, resampled, milliseconds)
        else:
            scores = RunScores({task.main_figure(): None, "per_class": {}, "error": None}, [], None)
            report = TaskReport(scores="", notes=[], history=[])

        history_file = predictor.saved.source.with_name(HISTORY_FILE)
        history = json.loads(history_file.read_bytes()) if history_file.exists() else []
        if was_mirrored and history:
            _hint_at_no_flip(task, labels, history[-1]["loss"], report.confusion)

        text = describe_scores(scores.figures, task.headings)
        report = report._replace(scores=text, notes=labels.notes, history=history)
        write_task_report(self.path / REPORT_FILE, report)
        write_json(self.path / RESAMPLED_SCORES_FILE, scores._asdict())
        write_json(self.path / SCORES_FILE, scores.figures)

    def scores(self) -> RunScores:
        return RunScores(**read_json(self.path / RESAMPLED_SCORES_FILE))


def copy_file(source: Path, target: Path) -> None:
    with atomic_write(target) as partial:
        shutil.copyfile(source, partial)


def _hint_at_no_flip(
    task: Task, labels: TrainValLabels, loss: float, confusion: Tensor | None
) -> None:
    """Warns of the signs that mirroring has mixed two classes."""
    advice = "If the classes are mirror images, as left and right are, add --no-flip."
    if task.ended_at_chance(labels.train, loss):
        warn(f"Training ended at chance. {advice}")
    elif confusion is not None:
        for first, second in _confused_pairs(confusion, len(labels.classes))[:1]:
            names = f"{labels.classes[first]} from {labels.classes[second]}"
            warn(f"The model cannot tell {names}. {advice}")


def _confused_pairs(confusion: Tensor, classes: int) -> list[list[int]]:
    """Returns the pairs of classes that are swapped in more than two fifths of their cases."""
    counts = confusion[:classes, :classes]
    swapped = counts + counts.T
    right = counts.diagonal() + counts.diagonal()[:, None]
    is_confused = (3 * swapped > 2 * right) & (swapped + right >= FEWEST_CONFUSED)
    return is_confused.triu(1).nonzero().tolist()
