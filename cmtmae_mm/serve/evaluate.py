"""`cmtmae evaluate`: a finished model's scores on other labels."""

import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.data.sources.gather import Excluded
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import BandsOption, ImageOptions, RangeOption, TileOption
from cmtmae_mm.labels.samples import ModelClasses, Sample, Split, paths_of
from cmtmae_mm.labels.trained import TrainedPhotos
from cmtmae_mm.runtime.outputs import Outputs, output_folder
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.serve.tables import describe_scores, describe_thresholds
from cmtmae_mm.tasks.predictions import Prediction
from cmtmae_mm.tasks.scores import sampling_error
from cmtmae_mm.viz.page import REPORT_FILE
from cmtmae_mm.viz.task_report import Mistake, TaskReport, task_report_page
from cmtmae_mm.weights.model_file import TaskModel, read_model

SCORES_FILE = "scores.json"
EVALUATIONS = Outputs("evaluate", ".cmtmae.evaluation", (SCORES_FILE, REPORT_FILE))
FEWEST_RESAMPLED = 5  # fewer photos cannot show their spread
MISTAKES_SHOWN = 8


class Evaluation(NamedTuple):
    figures: dict[str, Any]  # what `--json` prints
    resampled: list[float]  # the main figure, in each resample of the photos
    milliseconds: float  # of the model, for each photo
    report: TaskReport  # still without its text


def evaluate(
    model: str | Path,
    labels: str | Path,
    output: str | Path | None = None,
    *,
    split: str | None = None,
    tile: TileOption = None,
    exclude: Sequence[str] | None = None,
    bands: BandsOption = None,
    range: RangeOption = None,
) -> dict[str, Any]:
    """Does what `cmtmae evaluate` does, and returns what its `--json` prints."""
    options = ImageOptions(bands, range, tile=tile)
    predictor = Predictor.of(read_model(model), options).on_device()
    outputs = output_folder(Path(output).expanduser(), EVALUATIONS) if output else nullcontext()
    with TemporaryDirectory() as scratch, outputs as folder:
        source = Path(labels).expanduser()
        labelled, notes = _read_labels(predictor, source, split, exclude, Path(scratch))
        samples = _new_to(predictor.saved, labelled)
        evaluation = evaluation_of(predictor.for_photos(paths_of(samples)), samples)

        figures = evaluation.figures
        if len(samples) < len(labelled):
            figures["left_out"] = len(labelled) - len(samples)
            notes.append(
                f"Left out {figures['left_out']:,} of the {len(labelled):,} photos: "
                "the model was trained on them."
            )
        title = f"On {len(samples):,} photos at {evaluation.milliseconds:.0f} ms each"
        text = describe_scores(figures, predictor.task.headings, title)
        if "thresholds" in figures:
            text += f"\n\n{describe_thresholds(figures['thresholds'])}"
        print(*notes, text, sep="\n")

        if folder:
            report = evaluation.report._replace(scores=text, notes=notes)
            folder.write_text(SCORES_FILE, json.dumps(figures, indent=1))
            folder.write_text(REPORT_FILE, task_report_page(report, "CMT-MAE evaluation"))
            print(f"\nReport: {folder.path / REPORT_FILE}")
    return figures


def _read_labels(
    predictor: Predictor,
    source: Path,
    split_name: str | None,
    exclude: Sequence[str] | None,
    scratch: Path,
) -> tuple[list[Sample], list[str]]:
    """Returns the samples and some notes. The default split is `val`, `test` or `train`."""
    task, saved = predictor.task, predictor.saved
    splits = task.splits_in(source)
    name = split_name or next((name for name in ("val", "test", "train") if name in splits), None)
    if name and name not in splits:
        raise UserError(
            f"{source} has no {name} split. Leave out --split, or give that split's labels."
        )
    split = splits[name] if name else Split(source)
    notes = [f"This is the {name} split."] if name else []

    excluded = Excluded(exclude or (), source if source.is_dir() else source.parent)
    known = ModelClasses(saved.classes, saved.mask_values)
    labels = task.read_labels([split], excluded.file, scratch, known)
    excluded.warn_of_unused()
    return labels.sets[0], notes + labels.notes


def _new_to(model: TaskModel, labelled: list[Sample]) -> list[Sample]:
    samples = TrainedPhotos.of_model(model).new_among(labelled, model.classes)
    if not samples:
        raise UserError(
            f"The model was trained on all {len(labelled):,} of these photos, so none is left "
            "to score. Give labels of photos that are new to it."
        )
    return samples


def evaluation_of(predictor: Predictor, samples: Sequence[Sample]) -> Evaluation:
    """Scores a model along `predict`'s path, so that the two cannot disagree."""
    predictor = replace(predictor, keeps_probabilities=True)
    task, seconds = predictor.task, []

    def timed_predictions() -> Iterator[Prediction]:
        for prediction in predictor.predictions(paths_of(samples)):
            seconds.append(prediction.seconds)
            yield prediction

    scores = task.score(timed_predictions(), samples)
    resampled = scores.resampled
    if len(samples) < FEWEST_RESAMPLED:
        resampled = dict.fromkeys(resampled, np.empty(0))
    errors = {figure: sampling_error(values) for figure, values in resampled.items()}
    report = TaskReport(
        scores="",
        notes=[],
        history=[],
        classes=task.classes,
        confusion=scores.confusion,
        mistakes=_worst_mistakes(predictor, samples, scores.wrongness),
        counted=task.counted,
        thresholds=scores.figures.get("thresholds"),
    )
    return Evaluation(
        figures=scores.figures | {"error": errors.get(task.main_figure()), "errors": errors},
        resampled=resampled.get(task.main_figure(), np.empty(0)).tolist(),
        milliseconds=1000 * sum(seconds) / len(samples),
        report=report,
    )


def _worst_mistakes(
    predictor: Predictor, samples: Sequence[Sample], wrongness: dict[int, float]
) -> list[Mistake]:
    """Predicts those photos again, since all predictions would not fit in memory."""
    wrong = [number for number in wrongness if wrongness[number]]
    wrong.sort(key=lambda number: -wrongness[number])
    draw = predictor.task.draw
    mistakes = []
    for number in wrong[:MISTAKES_SHOWN]:
        sample = samples[number]
        for prediction in predictor.predictions(paths_of([sample])):
            mistakes.append(Mistake(sample["img_path"], draw(prediction, sample), draw(prediction)))
    return mistakes
