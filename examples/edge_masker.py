"""A masker that keeps patches visible where there is both attention and detail."""

from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.models import Masker


@MODELS.register_module()
class EdgeMasker(Masker):
    """Draws in proportion to attention times edge strength to the `power`."""

    def __init__(self, power: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.power = power

    def scores(self, images: Tensor, attention_map: Tensor) -> Tensor:
        grey = images.mean(1)
        slope_y, slope_x = torch.gradient(grey, dim=(1, 2))
        edges = F.adaptive_avg_pool2d(slope_y.hypot(slope_x), self.grid).flatten(1)  # (B, N)
        weights = attention_map * (edges + 1e-3) ** self.power
        # The top of weights over exponential noise is a draw without replacement.
        return weights / torch.empty_like(weights).exponential_()
