"""A loss term that predicts the edges within each hidden patch."""

import torch
from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.models import LossTerm, Step


@MODELS.register_module()
class EdgeTerm(LossTerm):
    name = "edges"

    def width(self, patch_size: int, channels: int, features: int) -> int:
        return 2 * patch_size**2

    def target(self, step: Step) -> Tensor:
        slopes = torch.gradient(step.images.mean(1), dim=(1, 2))
        return step.hidden_patches(torch.stack(slopes, dim=1))
