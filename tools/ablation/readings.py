"""Readings of the paper that only the study tries."""

from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.models import CollaborativeMasker


@MODELS.register_module()
class TemperedMasker(CollaborativeMasker):
    """Draws in proportion to the map to the power of 1 / `temperature`."""

    def __init__(self, temperature: float, **options: Any) -> None:
        super().__init__(**options)
        self.temperature = temperature

    def _guided(self, attention_map: Tensor, noise: Tensor) -> Tensor:
        return super()._guided(attention_map ** (1 / self.temperature), noise)
