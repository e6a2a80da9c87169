"""What the tasks share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from PIL import Image, ImageOps
from torch import Tensor

from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.downstream.predictor import Answer
from cmtmae_mm.viz.masks import colours

DRAWN_SIDE = 640  # smaller photos leave no room for the text


class Scores(NamedTuple):
    figures: dict[str, Any]  # in percent, with `per_class`
    confusion: Tensor  # (truth, answer); for detection, the last row and column are "nothing"
    errors: dict[int, float]  # how wrong each sample's answer is; zero if it is right


class Task(ABC):
    def __init__(self, classes: list[str]) -> None:
        self.classes = classes

    @staticmethod
    def palette(classes: int) -> list[tuple[int, ...]]:
        return colours(classes)

    @abstractmethod
    def write(self, answers: Iterable[Answer], names: Sequence[str], folder: Path) -> Path:
        """Streams them to disk, and returns the file or folder that holds them."""

    @abstractmethod
    def score(self, answers: Iterable[Answer], samples: Sequence[Sample]) -> Scores: ...

    @abstractmethod
    def _visualizer(self) -> Any: ...

    @abstractmethod
    def _draw(
        self, visualizer: Any, photo: np.ndarray, answer: Answer, truth: Sample | None
    ) -> None:
        """`photo` is the answer's, perhaps enlarged."""

    def draw(self, answer: Answer, truth: Sample | None = None) -> Image.Image:
        """The answer, or else the `truth`, on the photo."""
        if not hasattr(self, "_drawer"):
            self._drawer = self._visualizer()
            palette = self.palette(len(self.classes))
            self._drawer.dataset_meta = {"classes": self.classes, "palette": palette}
        photo = Image.fromarray(answer.photo)
        if max(photo.size) < DRAWN_SIDE:
            photo = ImageOps.contain(photo, (DRAWN_SIDE, DRAWN_SIDE))
        with rc_context({"text.parse_math": False}), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of missing glyphs, and of boxes at the edge
            self._draw(self._drawer, np.array(photo), answer, truth)
            return Image.fromarray(self._drawer.get_image())


def font_size(photo: np.ndarray) -> float:
    """In points. It grows with the photo, which a viewer shrinks to fit."""
    return 12 * max(photo.shape) / DRAWN_SIDE


def resized(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Class numbers, to this width and height."""
    return np.array(Image.fromarray(mask.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))


def percent(share: Any) -> float | None:
    return None if np.isnan(float(share)) else 100 * float(share)
