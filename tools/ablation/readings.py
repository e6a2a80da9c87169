"""Readings of the paper that only the study tries."""

from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.models import CMTMAEViT, CollaborativeMasker, MomentumEncoder
from cmtmae_mm.models.teacher_output import TeacherOutput
from cmtmae_mm.models.tokens import take, without_registers


@MODELS.register_module()
class TemperedMasker(CollaborativeMasker):
    """Draws in proportion to the map to the power of 1 / `temperature`."""

    def __init__(self, temperature: float, **options: Any) -> None:
        super().__init__(**options)
        self.temperature = temperature

    def _guided(self, attention_map: Tensor, noise: Tensor) -> Tensor:
        return super()._guided(attention_map ** (1 / self.temperature), noise)


@MODELS.register_module()
class EarlierMomentumEncoder(MomentumEncoder):
    """`f_s` comes from the block at this `share` of the depth. `A_s` stays the last block's."""

    def __init__(self, student: CMTMAEViT, share: float, **options: Any) -> None:
        super().__init__(student, **options)
        self.block = max(1, int(share * len(student.layers))) - 1

    @torch.no_grad()
    def forward(self, images: Tensor) -> TeacherOutput:
        seen: list[Tensor] = []
        with self.encoder.layers[self.block].register_forward_hook(
            lambda block, inputs, tokens: seen.append(tokens)
        ):
            attention = super().forward(images).attention
        features = self._normalise(without_registers(seen[0], self.encoder.variant))
        return TeacherOutput(attention, lambda rows: take(features, rows))
