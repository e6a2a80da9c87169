"""A fine-tuned model's predictions for a folder of photos, as files."""

from collections.abc import Iterator
from pathlib import Path

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.downstream.predictor import Predictor
from cmtmae_mm.downstream.tasks.base import Prediction
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.runtime.locks import WORK_FOLDER_MARK, locked
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.atomic import atomic_write
from cmtmae_mm.weights.model_file import TaskModel

OUTPUTS = ("predictions.csv", "detections.json", "masks", "shown")


def write_predictions(model: TaskModel, files: ImageFiles, folder: Path, show: bool) -> Path:
    """Returns the file or folder that holds them."""
    taken = [folder / name for name in OUTPUTS if (folder / name).exists()]
    if taken and not (folder / WORK_FOLDER_MARK).exists():
        raise UserError(f"{taken[0]} exists, and `predict` did not write it. Choose another -o.")
    inputs = {files.path(index).parent for index in range(len(files))}
    if any(place.resolve().is_relative_to(path.resolve()) for path in taken for place in inputs):
        raise UserError(
            f"The predictions would replace the images in {files.root}. Choose another -o."
        )
    for path in filter(Path.is_dir, taken):
        warn(f"{path} is from an earlier run. Those of its files that are not written again stay.")
    task = (predictor := Predictor(model)).task
    predictor.model.to(best_device())

    def predictions() -> Iterator[Prediction]:
        prediction = None
        for prediction in predictor.predictions(list(files.sources()), files.reading):
            if show:
                name = files[prediction.number]
                name += "" if name.endswith(".jpg") else ".jpg"
                with atomic_write(folder / "shown" / name) as partial:
                    task.draw(prediction).save(partial, "JPEG", quality=90)
            yield prediction
        if prediction is None:
            raise UserError(f"None of the images in {files.root} can be read.")

    with locked(folder):
        return task.write(predictions(), files, folder)
