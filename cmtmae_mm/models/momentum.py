"""The momentum copy of the student."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.errors import check_choice
from cmtmae_mm.models.backbone import block_indices
from cmtmae_mm.models.schedules import Schedule, Scheduled
from cmtmae_mm.models.sources import Crops, TargetSource, TeacherOutput
from cmtmae_mm.models.student import Student
from cmtmae_mm.runtime.compiling import compilable

FLAT = 1e-4  # keeps a channel that does not vary from being blown up


@MODELS.register_module()
class MomentumEncoder(TargetSource):
    """Its weights stay in fp32: in bf16 an update of a thousandth would round to nothing.

    Args:
        momentum: The weight of the old value in each update. It may be a schedule.
        norm: Layer-norm the features without affine (`plain`), apply the encoder's own `final`
            norm, or `none`. `instance` is `plain`, and then standardises each channel over the
            image's patches, as data2vec does.
        from_blocks: Start from the mean of these blocks' layer-normed outputs, and not from the
            last block's output. The first block is 0.
    """

    progress = 0.0  # the share of the stage that is done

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
        self.width, self.norm = student.embed_dims, norm
        self.from_blocks = block_indices("momentum_encoder", from_blocks, student)
        self.momentum = momentum

    @property
    def momentum(self) -> Any:
        """Its value at this step. A hook may set a number or a schedule."""
        return self._momentum.at(self.progress)

    @momentum.setter
    def momentum(self, given: Scheduled) -> None:
        self._momentum = Schedule("momentum_encoder.momentum", given)

    def look_at(self, crops: Crops) -> TeacherOutput:
        return self(crops.for_student)

    @torch.no_grad()
    def forward(self, images: Tensor) -> TeacherOutput:
        if self.from_blocks:
            output = self.encoder.average_of_blocks(images, self.from_blocks, self._normalise)
        else:
            output = self.encoder.forward_with_attention(images, self._normalise)
        if self.norm != "instance":
            return output
        tokens = output.all_features().float()
        deviation, mean = torch.std_mean(tokens[:, 1:], dim=1, correction=0, keepdim=True)
        return TeacherOutput.of(output.attention, (tokens - mean) / (deviation + FLAT))

    @compilable
    def _normalise(self, features: Tensor) -> Tensor:
        if self.norm in ("plain", "instance"):
            return F.layer_norm(features, features.shape[-1:], eps=1e-6)
        return self.encoder.ln1(features) if self.norm == "final" else features

    def reset(self, student: Student) -> None:
        self.encoder.load_state_dict(student.state_dict())

    @torch.no_grad()
    def update(self, student: Student) -> None:
        """ema = m * ema + (1 - m) * student, in one fused call."""
        average, current = list(self.encoder.parameters()), list(student.parameters())
        torch._foreach_lerp_(average, current, 1 - self.momentum)
        for own, latest in zip(self.encoder.buffers(), student.buffers(), strict=True):
            own.copy_(latest)

    def train(self, mode: bool = True) -> "MomentumEncoder":
        return super().train(False)
