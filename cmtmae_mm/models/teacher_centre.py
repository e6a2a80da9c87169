"""Centring the teacher's targets. What all images share would otherwise dominate each cosine."""

from typing import Any

import torch
from mmengine.dist import all_reduce
from torch import Tensor, nn


class TeacherCentre(nn.Module):
    """The mean class token and the mean patch token. Checkpoints hold them."""

    means: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(2, width))
        self.is_measured = False

    def measure(self, features: Tensor) -> None:
        """From all tokens of some images, (B, 1 + N, D), on every rank."""
        by_token = features.float().mean(0)
        self.means.copy_(torch.stack([by_token[0], by_token[1:].mean(0)]))
        all_reduce(self.means, "mean")
        self.is_measured = True

    def forward(self, features: Tensor, rows: Tensor) -> Tensor:
        """`features` (B, K, D) are those of the token rows (B, K)."""
        return features - self.means[rows.clamp_max(1)]

    def _load_from_state_dict(self, state: dict, prefix: str, *args: Any) -> None:
        self.is_measured |= f"{prefix}means" in state and bool(state[f"{prefix}means"].any())
        super()._load_from_state_dict(state, prefix, *args)
