"""A fine-tuned model's answers for a folder of photos, as files."""

from collections.abc import Iterator
from pathlib import Path

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.downstream.predictor import Answer, Predictor
from cmtmae_mm.downstream.tasks import TASKS
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.runtime.locks import WORK_FOLDER_MARK, locked
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.atomic import atomic_write
from cmtmae_mm.weights.model_file import TaskModel

OUTPUTS = ("predictions.csv", "detections.json", "masks", "shown")


def write_answers(model: TaskModel, files: ImageFiles, folder: Path, show: bool) -> Path:
    """Returns the file or folder that holds them."""
    taken = [folder / name for name in OUTPUTS if (folder / name).exists()]
    if taken and not (folder / WORK_FOLDER_MARK).exists():
        raise UserError(f"{taken[0]} exists, and `predict` did not write it. Choose another -o.")
    inputs = {files.path(index).parent for index in range(len(files))}
    if any(place.resolve().is_relative_to(path.resolve()) for path in taken for place in inputs):
        raise UserError(f"The answers would replace the images in {files.root}. Choose another -o.")
    for path in filter(Path.is_dir, taken):
        warn(f"{path} is from an earlier run. Those of its files that are not written again stay.")
    predictor, task = Predictor(model), TASKS[model.task](model.classes)
    predictor.model.to(best_device())

    def answers() -> Iterator[Answer]:
        answer = None
        for answer in predictor.answers(list(files.sources()), files.reading):
            if show:
                name = files[answer.number]
                name += "" if name.endswith(".jpg") else ".jpg"
                with atomic_write(folder / "shown" / name) as partial:
                    task.draw(answer).save(partial, "JPEG", quality=90)
            yield answer
        if answer is None:
            raise UserError(f"None of the images in {files.root} can be read.")

    with locked(folder):
        return task.write(answers(), files, folder)
