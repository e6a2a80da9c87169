"""Centring a teacher's targets.

Much of a teacher's features is one vector that all patches share. The decoder learns it at once,
which leaves the teacher's term with little gradient beside the momentum encoder's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from cmtmae_mm.runtime.compiling import compilable


class TeacherCentre(nn.Module):
    """The mean class token and the mean patch token. Checkpoints hold them."""

    means: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(2, width))
        self.is_measured = False

    def measure(self, features: Tensor) -> None:
        """From all tokens of some images, (B, 1 + N, D)."""
        by_token = features.float().mean(0)
        self.means.copy_(torch.stack([by_token[0], by_token[1:].mean(0)]))
        self.is_measured = True

    @compilable
    def forward(self, features: Tensor, rows: Tensor) -> Tensor:
        """`features` (B, K, D) are those of the token rows (B, K)."""
        return features - self.means[rows.clamp_max(1)]

    def _load_from_state_dict(self, state: dict, prefix: str, *args: Any) -> None:
        self.is_measured |= f"{prefix}means" in state and bool(state[f"{prefix}means"].any())
        super()._load_from_state_dict(state, prefix, *args)
