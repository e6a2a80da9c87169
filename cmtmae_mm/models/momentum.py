"""The momentum copy of the student."""

import copy

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import check_choice, check_share
from cmtmae_mm.models.student import Student
from cmtmae_mm.models.teacher_output import TeacherOutput


@MODELS.register_module()
class MomentumEncoder(nn.Module):
    """Its weights stay in fp32: in bf16 an update of a thousandth would round to nothing.

    Args:
        momentum: The weight of the old value in each update.
        norm: Layer-norm the features without affine (`plain`), apply the encoder's own `final`
            norm, or `none`.
    """

    def __init__(self, student: Student, momentum: float = 0.999, norm: str = "plain") -> None:
        super().__init__()
        check_choice("momentum_encoder.norm", norm, ("plain", "final", "none"))
        check_share("momentum_encoder.momentum", momentum)
        self.encoder = copy.deepcopy(student).requires_grad_(False).eval()
        self.momentum, self.norm = momentum, norm

    @torch.no_grad()
    def forward(self, images: Tensor) -> TeacherOutput:
        return self.encoder.forward_with_attention(images, self._normalise)

    def _normalise(self, features: Tensor) -> Tensor:
        if self.norm == "plain":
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
