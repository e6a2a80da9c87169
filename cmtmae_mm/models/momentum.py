"""The momentum copy of the student."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.errors import check_choice
from cmtmae_mm.models.backbone import block_indices
from cmtmae_mm.models.schedules import HasSchedules, Scheduled, ScheduledValue
from cmtmae_mm.models.sources import Crops, TargetSource, TeacherOutput
from cmtmae_mm.models.student import Student
from cmtmae_mm.models.tokens import plain_layer_norm
from cmtmae_mm.runtime.compiling import compilable

INSTANCE_NORM_EPS = 1e-4  # keeps a channel that does not vary from being blown up


@MODELS.register_module()
class MomentumEncoder(HasSchedules, TargetSource):
    """A moving average of the student, which gives attention and targets as a teacher does.

    Its weights stay in fp32: in bf16 an update of a thousandth would round to nothing.

    Args:
        momentum: The weight of the old value in each update. It may be a schedule.
        norm: Layer-norm the features without affine (`plain`), apply the encoder's own `final`
            norm, or `none`. `instance` is `plain`, and then standardises each channel over the
            image's patches, as data2vec does.
        from_blocks: Start from the mean of these blocks' layer-normed outputs, and not from the
            last block's output. The first block is 0.
    """

    momentum = ScheduledValue("momentum_encoder.momentum")

    def __init__(
        self,
        student: Student,
        momentum: Scheduled = 0.999,
        norm: str = "plain",
        from_blocks: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        check_choice("momentum_encoder.norm", norm, ("plain", "instance", "final", "none"))
        self.encoder: Any = copy.deepcopy(student).requires_grad_(False).eval()
        self.width = student.embed_dims
        self.norm = norm
        self.from_blocks = block_indices("momentum_encoder", from_blocks, student)
        self.momentum = momentum

    def look_at(self, crops: Crops) -> TeacherOutput:
        return self(crops.for_student)

    @torch.no_grad()
    def forward(self, images: Tensor) -> TeacherOutput:
        if self.from_blocks:
            output = self.encoder.average_of_blocks(images, self.from_blocks, self._norm_tokens)
        else:
            output = self.encoder.forward_with_attention(images, self._norm_tokens)
        if self.norm == "instance":
            return TeacherOutput.of(output.attention, _instance_norm(output.all_features()))
        return output

    @compilable
    def _norm_tokens(self, tokens: Tensor) -> Tensor:
        if self.norm == "none":
            return tokens
        if self.norm == "final":
            return self.encoder.ln1(tokens)
        return plain_layer_norm(tokens)

    @torch.no_grad()
    def update(self, student: Student) -> None:
        """Sets average = m * average + (1 - m) * student in one fused call, and copies buffers."""
        averages = list(self.encoder.parameters())
        torch._foreach_lerp_(averages, list(student.parameters()), 1 - self.momentum)
        for buffer, latest in zip(self.encoder.buffers(), student.buffers(), strict=True):
            buffer.copy_(latest)

    def reset(self, student: Student) -> None:
        self.encoder.load_state_dict(student.state_dict())

    def train(self, mode: bool = True) -> "MomentumEncoder":
        """Stays in eval mode."""
        return super().train(False)


def _instance_norm(tokens: Tensor) -> Tensor:
    """Standardises each channel by its mean and deviation over the image's patches."""
    tokens = tokens.float()
    deviation, mean = torch.std_mean(tokens[:, 1:], dim=1, correction=0, keepdim=True)
    return (tokens - mean) / (deviation + INSTANCE_NORM_EPS)
