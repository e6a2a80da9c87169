"""A fine-tuned model as a function of images."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cmtmae_mm.data.in_memory import as_source
from cmtmae_mm.data.ranges import reading_for_model
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks.scores import Threshold
from cmtmae_mm.tasks.tiles import Tile
from cmtmae_mm.weights.model_file import read_model


class Model:
    """Takes a path, a PIL image or an RGB array, and gives its prediction. A list gives a list.

    A call changes nothing in it, so threads may share one.
    """

    def __init__(self, predictor: Predictor, given: ImageOptions) -> None:
        self._predictor, self._given = predictor, given
        self.classes, self.network = predictor.task.classes, predictor.model

    def __call__(self, images: Any) -> Any:
        is_array = isinstance(images, np.ndarray | torch.Tensor)
        if isinstance(images, str | PathLike | Image.Image) or (is_array and images.ndim < 4):
            return self([images])[0]
        if isinstance(images, bytes) or not hasattr(images, "__iter__"):
            raise UserError(f"Got a {type(images).__name__}; give paths, PIL images or arrays.")
        known = self._predictor.saved.reading
        sources = [as_source(image, known.overridden(self._given)) for image in images]
        predictor = self._predictor.with_reading(reading_for_model(sources, known, self._given))
        results: list[Any] = []
        for start in range(0, len(sources), predictor.batch_size):
            numbers = range(len(sources))[start : start + predictor.batch_size]
            photos = [predictor.load(sources, number) for number in numbers]
            results += map(predictor.task.result, predictor.run(sources, photos))
        return results


def load_model(
    model: str | Path,
    *,
    threshold: Threshold = None,
    tile: Tile = None,
    bands: Sequence[int] | str | None = None,
    range: Sequence[float] | None = None,
) -> Model:
    """Any MODEL, on the GPU if there is one. The options are those of `predict`."""
    given = ImageOptions.of(locals())
    return Model(Predictor(read_model(model), tile=tile, threshold=threshold).on_device(), given)
