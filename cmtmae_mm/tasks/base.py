"""What a task gives to the commands, none of which asks which task it has."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from matplotlib import rc_context
from PIL import Image

from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.layouts import splits_of
from cmtmae_mm.labels.samples import LabelSets, LeftOut, ModelClasses, Sample, Split
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.runtime.outputs import OutputFolder
from cmtmae_mm.tasks.config_parts import FEWEST_PATCHES, Budget, ConfigParts, ModelChoices
from cmtmae_mm.tasks.exports import ExportJob, export_logits
from cmtmae_mm.tasks.predictions import (
    Prediction,
    Threshold,
    Thresholds,
    Writer,
    captioned,
    drawing_canvas,
    predictions_table,
)
from cmtmae_mm.tasks.pseudo_labels import PseudoLabeller
from cmtmae_mm.tasks.scores import TaskScores
from cmtmae_mm.tasks.tiles import HeightWidth, Tiler
from cmtmae_mm.tasks.views import View
from cmtmae_mm.weights.model_file import TaskModel
from cmtmae_mm.weights.spec import EncoderSpec


class Task(ABC):
    """One kind of labels and predictions, for a given list of classes.

    A new task sets `name`, `known_by` and `headings`, and writes the four abstract methods. The
    defaults of the rest suit an mmpretrain model that says something about the whole photo, and
    `DenseTask` has those for boxes and masks. Options that a task does not provide are refused.
    """

    name: ClassVar[str]  # on the command line
    known_by: ClassVar[tuple[str, ...]]  # the types of model or head that no other task has
    headings: ClassVar[dict[str, str]]  # of its figures, the main one first

    scope: ClassVar[str] = "mmpretrain"  # the OpenMMLab library
    other_types: ClassVar[tuple[str, ...]] = ()  # those that its model files may name besides
    class_layers: ClassVar[tuple[str, ...]] = ("head.fc",)  # which have rows for each class

    # Before layer decay. Many blocks are trained, in large batches.
    lr: ClassVar[float] = 3e-5
    on_cpu: ClassVar[Budget] = Budget(
        patches=64, frozen_share=1 / 4, batch=16, steps=1000, work=45e12, student_share=0.5
    )
    on_gpu: ClassVar[Budget] = Budget(patches=256, frozen_share=0, batch=32, steps=3000)

    photos_at_once: ClassVar[int] = 16  # in predicting
    predictions_name: ClassVar[str] = "predictions.csv"  # the file or folder that `writer` fills
    writes_probabilities: ClassVar[bool] = False  # whether it takes --probabilities
    counted: ClassVar[str] = "photos"  # what its confusion matrix counts

    tiler: ClassVar[Tiler | None] = None
    export_formats: ClassVar[tuple[str, ...]] = ()
    export_outputs: ClassVar[dict[str, Any]] = {}  # as the export's pipeline.json describes them

    def __init__(self, classes: list[str], threshold: Threshold = None) -> None:
        self.classes = classes
        self.thresholds = {} if threshold is None else self.read_threshold(threshold)

    @classmethod
    def of_model(cls, model: TaskModel, threshold: Threshold = None) -> "Task":
        return cls(model.classes, threshold)

    @classmethod
    def check_options(cls, options: ImageOptions) -> None:
        if options.tile_size and not cls.tiler:
            raise UserError(
                "--tile is for `segment` and `detect`. This model sees the whole photo."
            )

    # What every task writes.

    @classmethod
    @abstractmethod
    def read_labels(
        cls, splits: list[Split], left_out: LeftOut, folder: Path, known: ModelClasses | None = None
    ) -> LabelSets:
        """Returns the classes, and the samples of each split. Converted files go to `folder`."""

    @abstractmethod
    def config_parts(
        self, choices: ModelChoices, train: list[Sample], val: list[Sample]
    ) -> ConfigParts:
        """Returns the model, the pipelines and the metric for these samples."""

    @abstractmethod
    def result(self, prediction: Prediction) -> Any:
        """Returns the named tuple that `load_model` gives for a photo."""

    @abstractmethod
    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> TaskScores:
        """Compares each prediction with the sample of its number."""

    # Labels.

    @classmethod
    def splits_in(cls, source: Path) -> dict[str, Split]:
        """Returns the splits of a data set by name, and none for labels that are not split."""
        return splits_of(source, is_dense=False)

    @classmethod
    def notes_on(cls, samples: list[Sample]) -> list[str]:
        """Returns what the user should know of these labels before training."""
        return []

    def views(self, samples: list[Sample], spec: EncoderSpec) -> Iterator[View] | None:
        """Returns pictures of each class for the mirroring check, or None if it has no check."""
        return None

    @classmethod
    def pseudo_labeller(cls) -> PseudoLabeller:
        raise UserError(f"`{cls.name}` cannot learn from a teacher. Leave out --unlabelled.")

    # Training.

    def patch_side(self, vit: EncoderSpec) -> int:
        """Returns the pixels of the input that one of the ViT's patches spans."""
        return vit.patch_size

    def smallest_side(self, vit: EncoderSpec) -> int:
        """Returns the least height and width of an input."""
        return FEWEST_PATCHES * vit.patch_size

    def patch_grid(self, vit: EncoderSpec, size: HeightWidth) -> tuple[int, int]:
        """Returns the rows and columns of patches in an input of this size."""
        return chosen_grid(size, vit.patch_size)

    def adjust_config(self, config: dict[str, Any], choices: ModelChoices) -> None:  # noqa: B027
        """Changes what its loaders and its optimiser need otherwise than `configure` has it."""

    def class_rows(
        self, model: dict[str, Any], layer: str, classes: list[str]
    ) -> Sequence[str | None] | None:
        """Names the groups of rows in a layer of this model, or None if all classes share it."""
        return classes if layer in self.class_layers else None

    def ended_at_chance(self, samples: list[Sample], loss: float) -> bool:
        """Whether the last loss on these samples is that of a model that ignores its input."""
        return False

    # Predictions.

    @classmethod
    def main_figure(cls) -> str:
        """Returns the key of the figure by which models are compared."""
        return next(iter(cls.headings))

    @property
    def planes(self) -> int:
        """How many arrays of the photo's size a prediction may take."""
        return 128

    def read_threshold(self, threshold: Threshold) -> Thresholds:
        raise UserError(f"A model for `{self.name}` takes no --threshold.")

    def decide(self, data_sample: Any) -> Any:
        """Applies the thresholds to what the model gave."""
        return data_sample

    @contextmanager
    def writer(
        self, output: OutputFolder, names: Sequence[str], probabilities: bool = False
    ) -> Iterator[Writer]:
        """Yields a function that writes one prediction. `names` are those of all the photos."""
        with predictions_table(output, self.predictions_name, names) as table:
            yield lambda prediction: table.add(
                names[prediction.number], self.result(prediction)._asdict()
            )

    def draw(self, prediction: Prediction, truth: Sample | None = None) -> Image.Image:
        """Draws the prediction on its photo, or the `truth` if that is given."""
        with rc_context({"text.parse_math": False}), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of missing glyphs, and of boxes at the edge
            return Image.fromarray(self._draw(drawing_canvas(prediction), prediction, truth))

    def _draw(self, canvas: np.ndarray, prediction: Prediction, truth: Sample | None) -> np.ndarray:
        """Draws on `canvas`, which is the prediction's photo at a size that suits a viewer."""
        if truth:
            return captioned(canvas, {key: truth[key] for key in truth if key.startswith("gt_")})
        return captioned(canvas, self.result(prediction)._asdict())

    def export(self, job: ExportJob) -> float:
        """Writes one of `export_formats`, and returns its largest difference from the model."""
        return export_logits(job)
