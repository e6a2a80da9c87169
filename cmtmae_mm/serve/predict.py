"""A fine-tuned model's predictions for a folder of photos, as files."""

from collections.abc import Iterator
from pathlib import Path

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.files import encoded
from cmtmae_mm.runtime.outputs import PREDICTIONS, output_folder
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks.base import Prediction


def write_predictions(predictor: Predictor, files: ImageFiles, folder: Path, show: bool) -> Path:
    """Returns the file or folder that holds them."""
    outputs = [(folder / name).resolve() for name in PREDICTIONS.names]
    inputs = {files.path(index).parent for index in range(len(files))}
    if any(place.resolve().is_relative_to(path) for path in outputs for place in inputs):
        raise UserError(
            f"The predictions would replace the images in {files.root}. Choose another -o."
        )
    task = predictor.task

    def predictions() -> Iterator[Prediction]:
        prediction = None
        for prediction in predictor.predictions(list(files.sources())):
            if show:
                name = f"shown/{files[prediction.number].removesuffix('.jpg')}.jpg"
                with output.write(name) as partial:
                    partial.write_bytes(encoded(task.draw(prediction), "JPEG", quality=90))
            yield prediction
        if prediction is None:
            raise UserError(f"None of the images in {files.root} can be read.")

    with output_folder(folder, PREDICTIONS) as output:
        return folder / task.write(predictions(), files, output)
