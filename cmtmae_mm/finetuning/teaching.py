"""`finetune --unlabelled`: a model from the labels only, a teacher, and its student."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from cmtmae_mm.data.sources.path_lists import as_line
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.finetuning.folder import (
    ADAPTED_ENCODER_FOLDER,
    ADAPTED_TEACHER_FOLDER,
    LABELS_ONLY_FOLDER,
    TAUGHT_FOLDER,
    TEACHER_FOLDER,
    FinetuneFolder,
    weights_fact,
)
from cmtmae_mm.finetuning.labelled import TrainValLabels, with_label_files_in
from cmtmae_mm.finetuning.plan import RunPlan, check_readable, plan_run
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.finetuning.run import CONFIG_FILE, Run, copy_file
from cmtmae_mm.finetuning.teacher import (
    finished_teacher,
    fit_linear_teacher,
    plan_teacher,
    teacher_of,
)
from cmtmae_mm.finetuning.unlabelled import read_unlabelled
from cmtmae_mm.finetuning.verdict import describe_verdict, is_clearly_worse, judge_teaching
from cmtmae_mm.labels.samples import Labels, Sample, paths_of
from cmtmae_mm.migrations import keep_replaced_network
from cmtmae_mm.pretraining.pipeline import PretrainFolder
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.runtime.files import read_json, write_json, write_text
from cmtmae_mm.serve.evaluate import SCORES_FILE
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks.tiles import tiles_of
from cmtmae_mm.viz.page import REPORT_FILE, add_verdict
from cmtmae_mm.weights.encoder_file import ENCODER_FILE
from cmtmae_mm.weights.model_file import MODEL_FILE, TaskModel, read_model, reading_in

ANSWERS_FILE = "labels/answers.json"  # the teacher's labels
FEWEST_TO_ADAPT = 200  # unlabelled photos


class TeachingFolder(FinetuneFolder):
    """Each model has a folder of its own. The student that is kept is then copied to the top."""

    photos: list[Sample]  # the unlabelled ones, once `read_inputs` has chosen them
    photos_note: str

    def __init__(self, path: str | Path, request: FinetuneRequest) -> None:
        super().__init__(path, request)
        self.labeller = request.task_class.pseudo_labeller()
        self.teacher_source = teacher_of(request)
        if torch.cuda.is_available():
            self.most_photos = self.labeller.most_photos_on_gpu
        else:
            self.most_photos = self.labeller.most_photos_on_cpu

    @property
    def first_run(self) -> Run:
        return self.run_in(self.path / LABELS_ONLY_FOLDER, self.request.encoder)

    def read_inputs(self) -> dict[str, str]:
        facts = super().read_inputs()
        self.photos, self.photos_note = read_unlabelled(self.request, self.labels, self.most_photos)
        digest = hashlib.sha256("".join(photo["digest"] for photo in self.photos).encode())
        facts["unlabelled_photos"] = f"{len(self.photos)} photos, {digest.hexdigest()[:8]}"
        return facts | weights_fact("teacher_weights", self.request.teacher)

    def plan(self) -> RunPlan:
        """Plans the first run, and tries the teacher so that an unfit one is refused at once."""
        finished = finished_teacher(self.request, self.labels)
        plan = super().plan()
        check_readable(self.photos, reading_in(plan.config.test_pipeline))
        if finished:
            self._finished_predictor(finished, plan.config)
            how = "as it is"
        else:
            self._plan_teacher(self.teacher_source)
            how = "frozen, with a head fitted to the labels"
        more = [("Teacher", f"{self.teacher_source}, {how}"), ("To teach", self.photos_note)]
        return plan._replace(summary=plan.summary + more)

    def resume(self) -> None:
        """Each run is taken up in its turn."""

    def finish(self) -> None:
        labels_only = self.first_run
        self._complete(labels_only, "The student, on the labels only", super().plan)

        teacher = self.run_in(self.path / TEACHER_FOLDER)
        finished = finished_teacher(self.request, self.labels)
        if not finished:
            self._fit_teacher(teacher, self.teacher_source)
            teacher = self._plain_or_adapted(teacher, labels_only)
        if not (self.path / ANSWERS_FILE).exists():
            if finished:
                predictor = self._finished_predictor(finished, load_config(labels_only.config))
                self._score_finished(predictor, teacher)
            else:
                predictor = Predictor.of(read_model(teacher.model), trusted=True).on_device()
            self._label_photos(predictor)

        taught = self.run_in(self.path / TAUGHT_FOLDER, self.request.encoder, self.teacher_source)
        self._complete(taught, "The student, with the teacher's labels", self._plan_taught)
        self._keep_student(labels_only, teacher, taught)

    def _complete(self, run: Run, title: str, make_plan: Callable[[], RunPlan]) -> None:
        """Begins or resumes a run, unless it is finished."""
        if run.model.exists():
            return
        print(f"\n{title}", flush=True)
        if run.config.exists():
            run.take_up()
        else:
            plan = make_plan()
            print(plan.describe("Model", "Taught", "Tiles", "Length"), flush=True)
            run.save(plan.config, plan.epoch_samples)
        run.train()
        run.finish(self.labels)

    # A teacher that is a finished model.

    def _finished_predictor(self, teacher: TaskModel, student: Config) -> Predictor:
        """The teacher takes the user's --range, and the --bands too if their number suits it."""
        options = replace(self.request.reading, tile=None)
        if options.bands:  # in the student's config, `all` has become their numbers
            options = replace(options, bands=reading_in(student.test_pipeline).bands)
        if options.channels != teacher.reading.channels:
            options = replace(options, bands=None)
        photos = paths_of(self.labels.val + self.photos)
        return Predictor.of(teacher, options).for_photos(photos).on_device()

    def _score_finished(self, predictor: Predictor, run: Run) -> None:
        classes, val = predictor.saved.classes, self.labels.val
        if classes != self.labels.classes:
            numbers = [classes.index(name) for name in self.labels.classes]
            val = [self.labeller.renumbered(sample, numbers, self.masks) for sample in val]
        run.score(
            predictor, TrainValLabels(classes, train=[], val=val, notes=[]), was_mirrored=False
        )

    # A teacher that is an encoder.

    def _plan_teacher(self, encoder: str) -> RunPlan:
        return plan_teacher(self.request, encoder, self.labels, self.masks, len(self.photos))

    def _fit_teacher(self, run: Run, encoder: str) -> None:
        if not self.labeller.fits_linear_head:
            self._complete(run, "The teacher", lambda: self._plan_teacher(encoder))
        elif not run.model.exists():
            plan = self._plan_teacher(encoder)
            print("\nThe teacher", plan.describe("Model"), sep="\n", flush=True)
            run.save(plan.config, plan.epoch_samples)
            targets = self.labeller.linear_targets(plan.epoch_samples.train, self.labels.classes)
            fit_linear_teacher(plan.config, plan.epoch_samples, targets, run.last)
            run.finish(self.labels)

    def _plain_or_adapted(self, plain: Run, labels_only: Run) -> Run:
        """Returns the run that teaches. A linear teacher that does not lead is adapted first."""
        can_adapt = self.labeller.fits_linear_head and len(self.photos) >= FEWEST_TO_ADAPT
        if not (can_adapt and self.labels.val):
            return plain
        figure = self.request.task_class.main_figure()
        plain_scores = plain.scores()
        lead = plain_scores.figures[figure] - labels_only.scores().figures[figure]
        if lead > (plain_scores.figures["error"] or 0):
            return plain
        encoder = self.path / ADAPTED_ENCODER_FOLDER / ENCODER_FILE
        if not encoder.exists():
            self._adapt(encoder.parent, plain.path / "photos.txt")
        adapted = self.run_in(self.path / ADAPTED_TEACHER_FOLDER)
        self._fit_teacher(adapted, str(encoder))
        return plain if is_clearly_worse(adapted.scores(), plain_scores, figure) else adapted

    def _adapt(self, folder: Path, photo_list: Path) -> None:
        print("\nThe teacher does not lead, so it is adapted to the photos.", flush=True)
        paths = sorted(map(os.path.realpath, paths_of(self.photos + self.labels.train)))
        write_text(photo_list, "\n".join(map(as_line, paths)))
        request = PretrainRequest(
            images=str(photo_list),
            init=self.teacher_source,
            recipe="adapt",
            **self.request.passed_on(),
        )
        AdaptingFolder(folder, request, compile=True).run()

    # The student.

    def _label_photos(self, teacher: Predictor) -> None:
        photos = self.photos
        if teacher.tile:  # the limit then counts tiles
            affordable = self.most_photos // len(tiles_of(photos[0], teacher.tile))
            photos = photos[: max(len(self.labels.train), affordable)]
        print(f"The teacher labels {len(photos):,} photos.", flush=True)
        samples = self.labeller.samples_from(
            teacher.predictions(paths_of(photos)),
            photos,
            teacher.task.classes,
            Labels(self.labels.classes, self.labels.train),
            self.masks,
        )
        write_json(self.path / ANSWERS_FILE, {"samples": samples})

    def _plan_taught(self) -> RunPlan:
        """It gets the first run's network, so that the verdict shows what the photos gave."""
        answers = with_label_files_in(read_json(self.path / ANSWERS_FILE)["samples"], self.masks)
        plan = plan_run(self.request, self.labels, self.masks, taught=answers)
        keep_replaced_network(plan.config, load_config(self.first_run.config))
        return plan

    def _keep_student(self, labels_only: Run, teacher: Run, taught: Run) -> None:
        task = self.request.task_class
        figures = judge_teaching(
            labels_only.scores(), teacher.scores(), taught.scores(), task.main_figure()
        )
        figures["verdict"]["adapted"] = teacher.path.name == ADAPTED_TEACHER_FOLDER
        kept = taught if figures["verdict"]["kept"] == "taught" else labels_only
        for name in (CONFIG_FILE, REPORT_FILE):
            copy_file(kept.path / name, self.path / name)
        add_verdict(self.path / REPORT_FILE, describe_verdict(figures, task.headings))
        write_json(self.path / SCORES_FILE, figures)
        copy_file(kept.model, self.path / MODEL_FILE)


class AdaptingFolder(PretrainFolder):
    """Adapts the teacher, within a work folder that may move."""

    def compare(self, saved: dict[str, Any]) -> None:
        """A begun run has its own list of images, under the name that photos.txt had then."""
        self.request.images = saved["images"]
        super().compare(saved)
