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
        down, across = torch.gradient(images.mean(1), dim=(1, 2))
        edges = F.adaptive_avg_pool2d(down.hypot(across), self.grid).flatten(1)
        weights = attention_map * (edges + 1e-3) ** self.power
        return weights / torch.empty_like(weights).exponential_()
