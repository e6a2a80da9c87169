"""One model's training, in a folder that then holds the model, its scores and its report."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from mmengine.config import Config
from mmengine.registry import DefaultScope

from cmtmae_mm.auto.finetuning.configure import place_in
from cmtmae_mm.auto.finetuning.labelled import Labelled
from cmtmae_mm.auto.finetuning.results import Scored, score_and_report
from cmtmae_mm.auto.request import FinetuneRequest
from cmtmae_mm.auto.work_folder import read_json, write_json
from cmtmae_mm.compat.text_files import config_text
from cmtmae_mm.data.labels.trained import NO_PHOTOS, TrainedPhotos
from cmtmae_mm.downstream.predictor import Predictor
from cmtmae_mm.downstream.tasks import KINDS
from cmtmae_mm.downstream.tasks.recipe import FLIP
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.hooks.finetune import LAST_FILE
from cmtmae_mm.engine.launch import train
from cmtmae_mm.weights.atomic import atomic_write, write_text
from cmtmae_mm.weights.checkpoints import checkpoints_in
from cmtmae_mm.weights.model_file import MODEL_FILE, read_model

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
        if epoch.inherited == NO_PHOTOS:  # an earlier release began the run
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
