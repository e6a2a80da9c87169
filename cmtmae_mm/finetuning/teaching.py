"""`finetune --unlabelled`: a model from the labels only, a teacher, and its student."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from cmtmae_mm.data.ranges import reading_for_model
from cmtmae_mm.data.sources.gather import as_line
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.finetuning.folder import TAUGHT_FOLDERS, FinetuneFolder, weights_fact
from cmtmae_mm.finetuning.labelled import Labelled, renumbered, with_masks_in
from cmtmae_mm.finetuning.plan import Plan, plan
from cmtmae_mm.finetuning.run import (
    CONFIG_FILE,
    REPORT_FILE,
    SCORES_FILE,
    Run,
    copy_file,
    score_and_report,
)
from cmtmae_mm.finetuning.teacher import (
    finished_teacher,
    fit_linear_teacher,
    plan_teacher,
    teacher_of,
    teacher_predictor,
)
from cmtmae_mm.finetuning.unlabelled import read_unlabelled
from cmtmae_mm.finetuning.verdict import describe_verdict, is_clearly_worse, judge
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.samples import Labels, Sample, paths_of
from cmtmae_mm.migrations import keep_replaced_network
from cmtmae_mm.pretraining.pipeline import PretrainFolder
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.runtime.files import read_json, write_json, write_text
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks import KINDS
from cmtmae_mm.tasks.tiles import windows
from cmtmae_mm.viz.task_report import add_verdict
from cmtmae_mm.weights.encoder_file import ENCODER_FILE
from cmtmae_mm.weights.model_file import MODEL_FILE, TaskModel, read_model, reading_in

ANSWERS_FILE = "labels/answers.json"
# The most unlabelled photos that are used, on a CPU and on a GPU. More would hardly be seen.
MOST_PHOTOS, MOST_DENSE_PHOTOS = (5_000, 100_000), (400, 20_000)
FEWEST_TO_ADAPT = 200


class AdaptingFolder(PretrainFolder):
    """Adapts the teacher, within a work folder that may move."""

    def compare(self, saved: dict[str, Any]) -> None:
        """A begun run has its own list of images, under the name that photos.txt had then."""
        self.request.images = saved["images"]
        super().compare(saved)


class TeachingFolder(FinetuneFolder):
    """Each model has a folder of its own. The student that is kept is then copied to the top."""

    @property
    def first_run(self) -> Run:
        return self.run_in(self.path / TAUGHT_FOLDERS[0], self.request.encoder)

    def read_inputs(self) -> dict[str, str]:
        facts, self.task = super().read_inputs(), KINDS[self.request.kind]
        self.most = (MOST_DENSE_PHOTOS if self.task.is_dense else MOST_PHOTOS)[
            torch.cuda.is_available()
        ]
        self.photos, self.note = read_unlabelled(self.request, self.labels, self.most)
        digest = hashlib.sha256("".join(photo["digest"] for photo in self.photos).encode())
        facts["unlabelled_photos"] = f"{len(self.photos)} photos, {digest.hexdigest()[:8]}"
        return facts | weights_fact("teacher_weights", self.request.teacher)

    def plan(self) -> Plan:
        """Of the first run. A teacher that does not fit is refused before that."""
        model, found = finished_teacher(self.request, self.labels), super().plan()
        reading = reading_in(found.config.test_pipeline)
        if reading.range is None:  # so deep photos among the unlabelled ones need --range
            reading_for_model(paths_of(self.photos), reading, ImageOptions())
        if model:
            self._teacher_predictor(model, found.config)
        else:
            self._plan_teacher(teacher_of(self.request))
        how = "as it is" if model else "frozen, with a head fitted to the labels"
        lines = (
            found.summary,
            f"Teacher   {teacher_of(self.request)}, {how}",
            f"To teach  {self.note}",
        )
        return found._replace(summary="\n".join(lines))

    def resume(self) -> None:
        """Each run is taken up in its turn."""

    def finish(self) -> None:
        alone, teacher = self.first_run, self.run_in(self.path / TAUGHT_FOLDERS[1])
        sources = self.request.encoder, teacher_of(self.request)
        taught = self.run_in(self.path / TAUGHT_FOLDERS[2], *sources)
        self._complete(alone, "The student, on the labels only", super().plan)
        model = finished_teacher(self.request, self.labels)
        if not model:
            self._fit(teacher, teacher_of(self.request))
            teacher = self._adapted(teacher, alone)
        if not (self.path / ANSWERS_FILE).exists():
            if model:
                predictor = self._teacher_predictor(model, load_config(alone.config))
                self._score(predictor, teacher)
            else:
                predictor = Predictor(read_model(teacher.model), trusted=True).on_device()
            self._answer(predictor)
        self._complete(taught, "The student, with the teacher's labels", self._plan_taught)
        runs = {"labels_only": alone, "teacher": teacher, "taught": taught}
        kept, figures = judge(
            {name: run.scored() for name, run in runs.items()}, self.task.first_figure()
        )
        figures["verdict"]["adapted"] = teacher.path.name != TAUGHT_FOLDERS[1]
        for name in (CONFIG_FILE, REPORT_FILE):
            copy_file(runs[kept].path / name, self.path / name)
        add_verdict(self.path / REPORT_FILE, describe_verdict(figures))
        write_json(self.path / SCORES_FILE, figures)
        copy_file(runs[kept].model, self.path / MODEL_FILE)

    def _plan_taught(self) -> Plan:
        """It has the first run's network, so that the verdict shows what the photos gave."""
        first = self.first_run
        found = plan(self.request, self.labels, first.masks, self._answers())
        keep_replaced_network(found.config, load_config(first.config))
        return found

    def _plan_teacher(self, encoder: str) -> Plan:
        return plan_teacher(
            replace(self.request, encoder=encoder),
            self.labels,
            self.first_run.masks,
            len(self.photos),
        )

    def _teacher_predictor(self, model: TaskModel, student: Config) -> Predictor:
        given = self.request.reading
        if given.bands:  # in the student's config, `all` has become their numbers
            given = replace(given, bands=reading_in(student.test_pipeline).bands)
        return teacher_predictor(model, given, [*self.labels.val, *self.photos])

    def _complete(self, run: Run, title: str, make_plan: Callable[[], Plan]) -> None:
        if run.model.exists():
            return
        print(f"\n{title}", flush=True)
        if run.config.exists():
            run.take_up()
        else:
            config, epoch, summary = make_plan()
            shown = (
                line
                for line in summary.splitlines()
                if line.startswith(("Model", "Taught", "Tiles", "Length"))
            )
            print(*shown, sep="\n", flush=True)
            run.save(config, epoch)
        run.train()
        run.finish(self.labels)

    def _score(self, predictor: Predictor, run: Run) -> None:
        classes = predictor.saved.classes
        val = renumbered(self.labels.val, self.labels.classes, classes, run.masks)
        labels = Labelled(classes, [], val, [])
        run.keep(score_and_report(predictor, labels, run.path / REPORT_FILE, flips=False))

    def _fit(self, run: Run, encoder: str) -> None:
        if self.task.is_dense:
            self._complete(run, "The teacher", lambda: self._plan_teacher(encoder))
        elif not run.model.exists():
            config, epoch, summary = self._plan_teacher(encoder)
            print("\nThe teacher", summary.splitlines()[0], sep="\n", flush=True)
            run.save(config, epoch)
            fit_linear_teacher(config, epoch.train, self.labels.classes, run.last)
            run.finish(self.labels)

    def _adapted(self, teacher: Run, alone: Run) -> Run:
        """The run that teaches. A classifier that does not lead is adapted to the photos first."""
        if self.task.is_dense or not self.labels.val or len(self.photos) < FEWEST_TO_ADAPT:
            return teacher
        figure, plain = self.task.first_figure(), teacher.scored()
        lead = plain.figures[figure] - alone.scored().figures[figure]
        if lead > (plain.figures["error"] or 0):
            return teacher
        encoder = self.path / TAUGHT_FOLDERS[3] / ENCODER_FILE
        if not encoder.exists():
            self._adapt(encoder.parent, teacher.path / "photos.txt")
        adapted = self.run_in(self.path / TAUGHT_FOLDERS[4])
        self._fit(adapted, str(encoder))
        return teacher if is_clearly_worse(adapted.scored(), plain, figure) else adapted

    def _adapt(self, folder: Path, photo_list: Path) -> None:
        print("\nThe teacher does not lead, so it is adapted to the photos.", flush=True)
        samples = *self.photos, *self.labels.train
        paths = sorted(os.path.realpath(sample["img_path"]) for sample in samples)
        write_text(photo_list, "\n".join(map(as_line, paths)))
        shared = {key: getattr(self.request, key) for key in ("devices", "seed", "bands", "range")}
        request = PretrainRequest(
            images=str(photo_list), init=teacher_of(self.request), recipe="adapt", **shared
        )
        AdaptingFolder(folder, request, compile=True).run()

    def _answer(self, predictor: Predictor) -> None:
        photos = self.photos
        if predictor.tile:
            tiles = sum(
                map(len, windows((photos[0]["height"], photos[0]["width"]), predictor.tile))
            )
            photos = photos[: max(len(self.labels.train), self.most // tiles)]
        print(f"The teacher labels {len(photos):,} photos.", flush=True)
        predictions = predictor.predictions(paths_of(photos))
        real = Labels(self.labels.classes, self.labels.train)
        samples = predictor.task.as_labels(predictions, photos, real, self.first_run.masks)
        write_json(self.path / ANSWERS_FILE, {"samples": samples})

    def _answers(self) -> list[Sample]:
        return with_masks_in(read_json(self.path / ANSWERS_FILE)["samples"], self.first_run.masks)
