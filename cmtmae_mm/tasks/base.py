"""What a task must give."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from matplotlib import rc_context
from PIL import Image, ImageOps
from torch import Tensor

from cmtmae_mm.labels.samples import Known, Labels, LabelSets, LeftOut, Sample, Split
from cmtmae_mm.runtime.outputs import OutputFolder
from cmtmae_mm.tasks.recipe import Budget, Choices, Recipe
from cmtmae_mm.tasks.scores import Threshold, least_scores
from cmtmae_mm.tasks.tiles import Window
from cmtmae_mm.viz.masks import colours


class Classification(NamedTuple):
    label: str | None  # None if no class reaches the threshold
    score: float  # its probability, or else the likeliest class's
    probabilities: dict[str, float]


class MultiLabelClassification(NamedTuple):
    labels: list[str]  # those that reach the threshold, the likeliest first
    scores: list[float]
    probabilities: dict[str, float]


class Segmentation(NamedTuple):
    mask: np.ndarray  # uint8 (height, width), of indices into the model's classes


class Detection(NamedTuple):
    boxes: np.ndarray  # (N, 4) as left, top, right and bottom in pixels, the surest first
    labels: list[str]
    scores: np.ndarray
    masks: list[dict] | None  # in COCO's run lengths, from Mask R-CNN


DRAWN_SIDE = 640  # smaller photos leave no room for the text
LARGEST_DRAWN = 4096


class Prediction(NamedTuple):
    number: int  # of the photo among those given
    size: tuple[int, int]  # the photo's width and height
    photo: np.ndarray  # RGB or more bands, perhaps reduced
    sample: Any  # the model's data sample, for `photo`


class Scores(NamedTuple):
    figures: dict[str, Any]  # in percent, with `per_class`
    confusion: (
        Tensor | None
    )  # (truth, prediction); for detection, the last row and column are "nothing"
    errors: dict[int, float]  # how wrong each sample's prediction is; zero if it is right
    resampled: dict[str, np.ndarray]  # the overall figures, in each of `resamples`


class Task(ABC):
    scope: ClassVar[str]  # the OpenMMLab library
    models: ClassVar[tuple[str, ...]]  # the types of its models
    types: ClassVar[set[str]]  # the others that a model file may name
    is_dense: ClassVar[bool] = True  # it predicts at the photo's size, one photo at a time
    lr: ClassVar[float] = 1e-4  # before layer decay
    on_cpu: ClassVar[Budget]
    on_gpu: ClassVar[Budget]
    headings: ClassVar[dict[str, str]]  # of its figures
    counted: ClassVar[str]  # in its confusion matrix
    exports: ClassVar[tuple[str, ...]] = ()
    class_layers: ClassVar[tuple[str, ...]]  # those of its model that have rows for each class

    def __init__(self, classes: list[str], threshold: Threshold = None) -> None:
        self.classes, self.least = classes, least_scores(threshold, classes)
        self.keeps_scores = False  # each class's probability is wanted too
        self.codes: Sequence[int] | None = None  # each class's value in the masks that are written

    @classmethod
    def first_figure(cls) -> str:
        return next(iter(cls.headings))

    @staticmethod
    def palette(classes: int) -> list[tuple[int, ...]]:
        return colours(classes)

    @staticmethod
    @abstractmethod
    def read_labels(
        splits: list[Split], left_out: LeftOut, folder: Path, known: Known | None = None
    ) -> LabelSets:
        """Of each split. It may write converted files to `folder`."""

    def for_training(self, samples: list[Sample]) -> list[Sample]:
        """Real samples and a teacher's, in a form that lets them share a batch."""
        return samples

    @abstractmethod
    def recipe(self, choices: Choices, samples: list[Sample]) -> Recipe:
        """The stock model, pipelines and metric for these training samples."""

    def decide(self, sample: Any) -> Any:
        """Applies the thresholds to the model's data sample."""
        return sample

    @abstractmethod
    def result(self, prediction: Prediction) -> Any:
        """What `load_model` returns."""

    @abstractmethod
    def as_labels(
        self, predictions: Iterable[Prediction], photos: list[Sample], real: Labels, folder: Path
    ) -> list[Sample]:
        """A teacher's predictions for `photos`, as samples like the `real` ones."""

    @property
    def planes(self) -> int:
        """How many arrays of the photo's size a prediction may take."""
        return 128

    @abstractmethod
    def write(
        self, predictions: Iterable[Prediction], names: Sequence[str], to: OutputFolder
    ) -> str:
        """Streams them to disk, and returns the name of the file or folder that holds them."""

    @abstractmethod
    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> Scores: ...

    @abstractmethod
    def _visualizer(self) -> Any: ...

    @abstractmethod
    def _draw(
        self, visualizer: Any, photo: np.ndarray, prediction: Prediction, truth: Sample | None
    ) -> None:
        """`photo` is the prediction's, perhaps resized."""

    def draw(self, prediction: Prediction, truth: Sample | None = None) -> Image.Image:
        """The prediction, or else the `truth`, on the photo."""
        if not hasattr(self, "_drawer"):
            self._drawer = self._visualizer()
            palette = self.palette(len(self.classes))
            self._drawer.dataset_meta = {"classes": self.classes, "palette": palette}
        photo = Image.fromarray(prediction.photo[..., :3])
        if (side := min(max(*photo.size, DRAWN_SIDE), LARGEST_DRAWN)) != max(photo.size):
            photo = ImageOps.contain(photo, (side, side))
        with rc_context({"text.parse_math": False}), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of missing glyphs, and of boxes at the edge
            self._draw(self._drawer, np.array(photo), prediction, truth)
            return Image.fromarray(self._drawer.get_image())


class DenseTask(Task):
    """One that can learn and predict in tiles."""

    output_layers: ClassVar[tuple[str, ...]]  # of its model; they learn under AdamW, not Muon

    @abstractmethod
    def object_sizes(self, samples: list[Sample]) -> tuple[float, float]:
        """In pixels: the usual size of the small classes, and the size that a tile must hold."""

    @abstractmethod
    def cut(self, sample: Sample, tiles: list[Window], folder: Path) -> list[Sample]:
        """The tiles that are worth learning, as samples."""

    @abstractmethod
    def stitch(self, rows: list[list[Window]], run: Callable[[Window], Any]) -> Any:
        """The data sample of a whole photo, from those that `run` gives for its tiles."""


def font_size(photo: np.ndarray) -> float:
    """In points. It grows with the photo, which a viewer shrinks to fit."""
    return 12 * max(photo.shape) / DRAWN_SIDE


def resized(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Class numbers, to this width and height."""
    return np.array(Image.fromarray(mask.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))
