"""`cmtmae evaluate`: a finished model's scores on other labels."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.data.ranges import reading_for_model
from cmtmae_mm.data.sources.gather import Excluded
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.layouts import splits_of
from cmtmae_mm.labels.samples import Known, LabelSets, Sample, Split, paths_of
from cmtmae_mm.labels.trained import TrainedPhotos
from cmtmae_mm.runtime.outputs import Outputs, output_folder
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.serve.tables import describe, describe_thresholds
from cmtmae_mm.tasks.scores import FEWEST_PHOTOS, error_of
from cmtmae_mm.tasks.tiles import Tile
from cmtmae_mm.viz.task_report import Mistake, TaskReport, task_report_page
from cmtmae_mm.weights.model_file import read_model

MISTAKES_SHOWN = 8
EVALUATIONS = Outputs("evaluate", ".cmtmae.evaluation", ("scores.json", "report.html"))


class Evaluation(NamedTuple):
    figures: dict[str, Any]  # what `--json` prints
    resampled: np.ndarray  # the first figure, in each resample of the photos
    milliseconds: float  # of the model, for each photo
    report: TaskReport  # still without its text


def evaluation_of(predictor: Predictor, samples: Sequence[Sample]) -> Evaluation:
    task, paths = predictor.task, [Path(sample["img_path"]) for sample in samples]
    task.keeps_scores, predictor.seconds = True, 0
    figures, confusion, errors, resampled = task.score(predictor.predictions(paths), samples)
    milliseconds, first = 1000 * predictor.seconds / len(paths), task.first_figure()
    if len(samples) < FEWEST_PHOTOS:
        resampled = {key: np.empty(0) for key in resampled}
    spreads = {key: error_of(values) for key, values in resampled.items()}
    worst = sorted(filter(errors.get, errors), key=lambda index: -errors[index])[:MISTAKES_SHOWN]
    mistakes = [
        Mistake(str(paths[index]), task.draw(prediction, samples[index]), task.draw(prediction))
        for index in worst
        for prediction in predictor.predictions([paths[index]])
    ]
    report = TaskReport(
        "", [], [], task.classes, confusion, mistakes, task.counted, figures["thresholds"]
    )
    figures |= {"error": spreads[first], "errors": spreads}
    return Evaluation(figures, resampled[first], milliseconds, report)


def evaluate(
    model: str | Path,
    labels: str | Path,
    output: str | Path | None = None,
    *,
    split: str | None = None,
    tile: Tile = None,
    exclude: Sequence[str] | None = None,
    bands: Sequence[int] | str | None = None,
    range: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Does what `cmtmae evaluate` does, and returns what its `--json` prints."""
    given = ImageOptions.of(locals())
    predictor = Predictor(saved := read_model(model), tile=tile).on_device()
    kept = output_folder(Path(output), EVALUATIONS) if output else nullcontext()
    with TemporaryDirectory() as scratch, kept as folder:
        found = _read(predictor, Path(labels).expanduser(), split, exclude, Path(scratch))
        labelled, notes = found.sets[0], found.notes
        samples = TrainedPhotos.of_model(saved).new_among(labelled, saved.classes)
        if not samples:
            raise UserError(
                f"The model was trained on all {len(labelled):,} of these photos, so none is left "
                "to score. Give labels of photos that are new to it."
            )
        predictor.reading = reading_for_model(paths_of(samples), saved.reading, given)
        figures, _, milliseconds, report = evaluation_of(predictor, samples)
        if trained := len(labelled) - len(samples):
            figures["left_out"] = trained
            notes.append(
                f"Left out {trained:,} of the {len(labelled):,} photos: "
                "the model was trained on them."
            )
        title = f"On {len(samples):,} photos at {milliseconds:.0f} ms each"
        text = f"{describe(figures, title)}\n\n{describe_thresholds(figures['thresholds'])}"
        print(*notes, text, sep="\n")
        if folder:
            page = task_report_page(report._replace(scores=text, notes=notes), "CMT-MAE evaluation")
            folder.write_text("scores.json", json.dumps(figures, indent=1))
            folder.write_text("report.html", page)
            print(f"\nReport: {folder.path / 'report.html'}")
    return figures


def _read(
    predictor: Predictor,
    source: Path,
    split: str | None,
    exclude: Sequence[str] | None,
    folder: Path,
) -> LabelSets:
    """Of a data set with splits, by default that for validation, or else that for testing."""
    task, known = predictor.task, Known(predictor.saved.classes, predictor.saved.mask_values)
    splits = splits_of(source, task.is_dense)
    name = split or next((name for name in ("val", "test", "train") if name in splits), None)
    if name and name not in splits:
        raise UserError(
            f"{source} has no {name} split. Leave out --split, or give that split's labels."
        )
    left_out = Excluded(exclude or (), source if source.is_dir() else source.parent)
    try:
        found = task.read_labels(
            [splits[name] if name else Split(source)], left_out.file, folder, known
        )
    except UserError as error:
        raise UserError(str(error).replace("--train lacks", "the model lacks")) from None
    left_out.warn_of_unused()
    return found._replace(notes=[f"This is the {name} split."] * bool(name) + found.notes)
