"""`cmtmae evaluate`: a finished model's scores on other labels."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cmtmae_mm.data.labels.layouts import splits_of
from cmtmae_mm.data.labels.samples import Known, LabelSets, Split, paths_of
from cmtmae_mm.data.labels.trained import TrainedPhotos
from cmtmae_mm.data.ranges import reading_for_model
from cmtmae_mm.data.sources.excluded import Excluded
from cmtmae_mm.downstream.output_folder import EVALUATIONS, output_folder
from cmtmae_mm.downstream.predictor import Predictor
from cmtmae_mm.downstream.scores.evaluation import evaluation_of
from cmtmae_mm.downstream.scores.tables import describe, describe_thresholds
from cmtmae_mm.downstream.tiling.windows import Tile
from cmtmae_mm.errors import UserError
from cmtmae_mm.viz.task_report import task_report_page
from cmtmae_mm.weights.model_file import read_model
from cmtmae_mm.weights.spec import ImageLoadOptions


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
    given = ImageLoadOptions.of(locals())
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
            for name, content in zip(
                EVALUATIONS.outputs, (json.dumps(figures, indent=1), page), strict=True
            ):
                with folder.write(name) as partial:
                    partial.write_text(content, encoding="utf-8", errors="backslashreplace")
            print(f"\nReport: {folder.path / name}")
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
