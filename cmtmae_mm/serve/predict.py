"""A fine-tuned model's predictions: as files from `predict`, and as values from `load_model`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cmtmae_mm.data.in_memory import as_image_source
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.gather import Images
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import BandsOption, ImageOptions, RangeOption, TileOption
from cmtmae_mm.runtime.files import encoded
from cmtmae_mm.runtime.outputs import PREDICTIONS, OutputFolder, output_folder
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks.predictions import Threshold
from cmtmae_mm.weights.model_file import read_model


def predict(
    model: str | Path,
    images: Images,
    output: str | Path,
    *,
    show: bool = False,
    threshold: Threshold = None,
    probabilities: bool = False,
    tile: TileOption = None,
    exclude: Sequence[str] | None = None,
    bands: BandsOption = None,
    range: RangeOption = None,
) -> Path:
    """Does what `cmtmae predict` does, and returns the file or folder of the predictions."""
    options = ImageOptions(bands, range, tile=tile)
    predictor = Predictor.of(read_model(model), options, threshold=threshold).on_device()
    task = predictor.task
    if probabilities and not task.writes_probabilities:
        raise UserError("--probabilities is for a classifier. Leave it out for this model.")

    files = gather_photos(images, exclude)
    sources = list(files.sources())
    predictor = predictor.for_photos(sources)
    print(files.summary())

    output = Path(output).expanduser()
    _check_spares_images(output, files)
    with (
        output_folder(output, PREDICTIONS) as folder,
        task.writer(folder, files, probabilities) as write,
    ):
        written = 0
        for prediction in predictor.predictions(sources):
            write(prediction)
            written += 1
            if show:
                name = files[prediction.number].removesuffix(".jpg")
                write_drawing(task.draw(prediction), folder, f"shown/{name}.jpg")
        if not written:
            raise UserError(f"None of the images in {files.root} can be read.")
    return output / task.predictions_name


def write_drawing(drawing: Image.Image, folder: OutputFolder, name: str) -> None:
    with folder.write(name) as partial:
        partial.write_bytes(encoded(drawing, "JPEG", quality=90))


def _check_spares_images(output: Path, files: ImageFiles) -> None:
    replaced = [(output / name).resolve() for name in PREDICTIONS.names]
    for folder in {files.path(index).parent for index in range(len(files))}:
        if any(folder.resolve().is_relative_to(path) for path in replaced):
            raise UserError(
                f"The predictions would replace the images in {files.root}. Choose another -o."
            )


def load_model(
    model: str | Path,
    *,
    threshold: Threshold = None,
    tile: TileOption = None,
    bands: BandsOption = None,
    range: RangeOption = None,
) -> "Model":
    """Loads any MODEL, on the GPU if there is one. The options are those of `predict`."""
    options = ImageOptions(bands, range, tile=tile)
    return Model(Predictor.of(read_model(model), options, threshold=threshold).on_device())


class Model:
    """Takes a path, a PIL image or an RGB array, and gives its prediction. A list gives a list.

    A call changes nothing in it, so threads may share one.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.classes = predictor.task.classes
        self.network = predictor.network

    def __call__(self, images: Any) -> Any:
        if _is_one_image(images):
            return self([images])[0]
        if isinstance(images, bytes) or not hasattr(images, "__iter__"):
            raise UserError(f"Got a {type(images).__name__}; give paths, PIL images or arrays.")
        sources = [as_image_source(image, self._predictor.reading) for image in images]
        predictor = self._predictor.for_photos(sources)

        results: list[Any] = []
        batch_size = predictor.task.photos_at_once
        for start in range(0, len(sources), batch_size):
            batch = enumerate(sources[start : start + batch_size], start)
            photos = [predictor.load(number, source) for number, source in batch]
            results += map(predictor.task.result, predictor.predict(photos))
        return results


def _is_one_image(images: Any) -> bool:
    if isinstance(images, np.ndarray | torch.Tensor):
        return images.ndim < 4
    return isinstance(images, str | PathLike | Image.Image)
