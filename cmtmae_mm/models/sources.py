"""The networks that see the whole image: any number of teachers, and the momentum encoder."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from cmtmae_mm.models.preprocessor import Normalise
from cmtmae_mm.models.teacher_output import TeacherOutput
from cmtmae_mm.models.tokens import resize

TEACHER, MOMENTUM = "teacher", "momentum"  # the names of the paper's two sources


@dataclass
class Crops:
    """A batch in the forms that the networks take. Each is made when it is first asked for."""

    inputs: Tensor  # normalised for the student, at the size of the crops
    normalise: Normalise
    student_size: tuple[int, int]

    @cached_property
    def for_student(self) -> Tensor:
        return resize(self.inputs, self.student_size)

    @cached_property
    def pixels(self) -> Tensor:
        """From 0 to 1, at the size of the crops."""
        return self.normalise.undo(self.inputs)


class TargetSource(nn.Module):
    """Gives an attention map, and then features, to the terms and the masker that name it."""

    width: int  # of its features

    def look_at(self, crops: Crops) -> TeacherOutput:
        raise NotImplementedError
