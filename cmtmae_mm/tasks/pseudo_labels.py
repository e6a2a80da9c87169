"""What a task gives so that a teacher can label photos for a student."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from cmtmae_mm.labels.samples import Labels, Sample
from cmtmae_mm.tasks.predictions import Prediction
from cmtmae_mm.weights.model_file import TaskModel


class PseudoLabeller(ABC):
    """Turns a teacher's predictions into samples. The defaults suit boxes and masks."""

    # More unlabelled photos than these would hardly be seen in training.
    most_photos_on_cpu: ClassVar[int] = 400
    most_photos_on_gpu: ClassVar[int] = 20_000
    teacher_patches: ClassVar[tuple[int, int]] = (350, 800)  # their least and most, on a CPU
    # Whether a frozen encoder's head is fitted to `linear_targets`, instead of being trained.
    fits_linear_head: ClassVar[bool] = False

    @abstractmethod
    def samples_from(
        self,
        predictions: Iterable[Prediction],
        photos: list[Sample],
        teacher_classes: list[str],
        real: Labels,
        folder: Path,
    ) -> list[Sample]:
        """Labels the `photos` in the form of the `real` samples. Files go to `folder`."""

    @abstractmethod
    def renumbered(self, sample: Sample, numbers: list[int], folder: Path) -> Sample:
        """Returns the sample with `numbers[n]` for each class n, since a teacher's may differ."""

    def check_teacher(self, teacher: TaskModel, source: str, real: list[Sample]) -> None:  # noqa: B027
        """Refuses a finished model of the task that cannot give labels like the `real` ones."""

    def in_one_form(self, samples: list[Sample], classes: list[str]) -> list[Sample]:
        """Returns real samples and a teacher's in a form that lets them share a batch."""
        return samples

    def linear_targets(self, samples: list[Sample], classes: list[str]) -> Tensor:
        """Returns the targets of logistic regression, with a row for each sample."""
        raise NotImplementedError
