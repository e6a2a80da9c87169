"""Centring and scaling a teacher's targets.

Much of a teacher's features is one vector that all patches share. The decoder learns it at once,
which leaves the teacher's term with little gradient beside the momentum encoder's. And in some
teachers, such as MAE, a few channels hold most of the variance and hide all the others.
"""

from typing import Any

import torch
from torch import Tensor, nn

from cmtmae_mm.runtime.compiling import compilable

# In times the median channel's deviation. CLIP's and DINOv2's largest is 3 to 7, and MAE's is 75.
OUTLIER, LEAST_DEVIATION = 10, 0.1


class TeacherCentre(nn.Module):
    """The mean class token, the mean patch token and each channel's scale. Checkpoints hold them.

    Args:
        scale: Divide each channel by its deviation over the patches. With `auto`, only if one of
            them is an outlier.
    """

    means: Tensor
    deviations: Tensor

    def __init__(self, width: int, scale: bool | str = False) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(2, width))
        self.register_buffer("deviations", torch.ones(width), persistent=bool(scale))
        self.scale, self.is_measured = scale, False

    def measure(self, features: Tensor) -> None:
        """From all tokens of some images, (B, 1 + N, D)."""
        by_token = features.float().mean(0)
        self.means.copy_(torch.stack([by_token[0], by_token[1:].mean(0)]))
        deviations = features[:, 1:].float().std((0, 1), correction=0)
        usual = deviations.median()
        is_wanted = deviations.max() > OUTLIER * usual if self.scale == "auto" else self.scale
        if is_wanted and usual > 0:
            self.deviations.copy_(deviations.clamp_min(LEAST_DEVIATION * usual))
        else:
            self.deviations.fill_(1)
        self.is_measured = True

    @compilable
    def forward(self, features: Tensor, rows: Tensor) -> Tensor:
        """`features` (B, K, D) are those of the token rows (B, K)."""
        return (features - self.means[rows.clamp_max(1)]) / self.deviations

    def _load_from_state_dict(self, state: dict, prefix: str, *args: Any) -> None:
        self.is_measured |= f"{prefix}means" in state and bool(state[f"{prefix}means"].any())
        super()._load_from_state_dict(state, prefix, *args)
