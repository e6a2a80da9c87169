"""A loss term that predicts the edges within each hidden patch."""

import torch
from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.models import LossTerm, Step


@MODELS.register_module()
class EdgeTerm(LossTerm):
    """Its target is the slope of the grey image at each pixel, down and across."""

    name = "edges"

    def width(self, patch_size: int, channels: int, features: int) -> int:
        return 2 * patch_size**2

    def target(self, step: Step) -> Tensor:
        grey = step.images.mean(1)
        slopes = torch.stack(torch.gradient(grey, dim=(1, 2)), dim=1)  # (B, 2, height, width)
        return step.hidden_patches(slopes)
