"""What a model gives for a photo, and what the tasks share in deciding, writing and drawing it."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from mmengine.visualization import Visualizer
from PIL import Image, ImageOps
from torch import Tensor

from cmtmae_mm.data.text_files import as_text, open_table
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.outputs import OutputFolder

SMALLEST_DRAWN, LARGEST_DRAWN = 640, 4096  # a smaller photo leaves no room for the text

Threshold = float | Mapping[str, float] | None  # as a user gives it: for all classes, or by name
Thresholds = dict[int, float]  # the least score of those classes that have one


class Prediction(NamedTuple):
    number: int  # of the photo among those given
    size: tuple[int, int]  # the photo's width and height
    photo: np.ndarray  # RGB or more bands, perhaps reduced
    data_sample: Any  # what the model gave for `photo`
    seconds: float = 0  # spent in the model


Writer = Callable[[Prediction], None]


def thresholds_of(threshold: Threshold, classes: list[str], first: int = 0) -> Thresholds:
    """Checks a user's threshold. A single number holds for the classes from `first` on."""
    is_by_name = isinstance(threshold, Mapping)
    by_name: Any = threshold if is_by_name else dict.fromkeys(classes[first:], threshold)
    unknown = by_name.keys() - set(classes)
    if unknown:
        raise UserError(f"--threshold names {some(unknown)}; the model has {some(classes, 8)}.")
    for value in by_name.values():
        if isinstance(value, str) or not 0 <= value <= 1:
            raise UserError(f"--threshold is {value!r}; it must be a number between 0 and 1.")
    return {classes.index(name): value for name, value in by_name.items()}


def winning_class(probabilities: Tensor, thresholds: Thresholds) -> tuple[Tensor, Tensor]:
    """Returns the class along the first axis, and whether there is one.

    The likeliest of those that reach their threshold wins, and else the likeliest without one.
    """
    ranks = probabilities.clone() if thresholds else probabilities
    for label, threshold in thresholds.items():
        ranks[label] = torch.where(ranks[label] >= threshold, ranks[label] + 2, -1)
    best, labels = ranks.max(0)
    return labels, best >= 0


def resized_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Returns the class numbers at this width and height."""
    return np.array(Image.fromarray(mask.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))


class PredictionsTable:
    """A CSV with a row for each photo. The first row's cells give the columns."""

    def __init__(self, file: IO[str]) -> None:
        self._rows = csv.writer(file)
        self._has_heading = False

    def add(self, path: str, cells: dict[str, Any]) -> None:
        if not self._has_heading:
            self._rows.writerow(["path", *map(as_text, cells)])
            self._has_heading = True
        texts = [as_text(cell) if isinstance(cell, str) else cell for cell in cells.values()]
        self._rows.writerow([as_text(path), *texts])


@contextmanager
def predictions_table(
    output: OutputFolder, name: str, texts: Iterable[str]
) -> Iterator[PredictionsTable]:
    """Opens a table in an encoding in which a spreadsheet can read all of `texts`."""
    with output.write(name) as partial, open_table(partial, texts) as file:
        yield PredictionsTable(file)


def drawing_canvas(prediction: Prediction) -> np.ndarray:
    """Returns the photo's first three bands, at a size that suits a viewer."""
    photo = Image.fromarray(prediction.photo[..., :3])
    side = min(max(*photo.size, SMALLEST_DRAWN), LARGEST_DRAWN)
    if side != max(photo.size):
        photo = ImageOps.contain(photo, (side, side))
    return np.array(photo)


def font_size(canvas: np.ndarray) -> float:
    """Returns a size in points. It grows with the canvas, which a viewer shrinks to fit."""
    return 12 * max(canvas.shape) / SMALLEST_DRAWN


def captioned(canvas: np.ndarray, values: dict[str, Any]) -> np.ndarray:
    """Writes the values in the canvas's corner."""
    text = "\n".join(f"{name}: {value}" for name, value in values.items())
    size = round(font_size(canvas))
    visualizer = Visualizer(image=canvas)
    visualizer.draw_texts(text, np.array([size, size]), size, "white", bboxes={"facecolor": "k"})
    return visualizer.get_image()


def width_and_height(array: np.ndarray) -> tuple[int, int]:
    return array.shape[1], array.shape[0]
