"""Logit adjustment (Menon et al., 2021), so that a classifier also names its rare classes."""

from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.models import LabelSmoothLoss
from mmpretrain.registry import MODELS
from torch import Tensor

MOST_BOOST = 5  # much more would let a smoothed label's remainder outweigh the right class


@MODELS.register_module()
class LogitAdjustedLoss(LabelSmoothLoss):
    """Training handicaps the rare classes, so the model's own logits favour them.

    Args:
        counts: Of each class's training samples.
        power: A class that is n times rarer than the commonest gains n ** `power` in odds.
    """

    handicap: Tensor

    def __init__(self, counts: Sequence[int], power: float = 0.5, **smoothing: Any) -> None:
        super().__init__(**smoothing)
        boost = (max(counts) / torch.tensor(counts).clamp_min(1)) ** power
        self.register_buffer("handicap", boost.clamp_max(MOST_BOOST).log(), persistent=False)

    def forward(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(logits - self.handicap, *args, **kwargs)
