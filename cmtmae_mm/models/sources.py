"""The networks that see the whole image, what they offer, and the centring of their targets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.preprocessor import STORED_SUFFIX, Normalise
from cmtmae_mm.models.tokens import resize, take
from cmtmae_mm.runtime.compiling import compilable

# The names of the paper's two sources.
TEACHER = "teacher"
MOMENTUM = "momentum"

# In times the median channel's deviation. CLIP's and DINOv2's largest is 3 to 7, and MAE's is 75.
OUTLIER_DEVIATION = 10
LEAST_DEVIATION = 0.1


class TeacherOutput(NamedTuple):
    """The mask depends on the attention and picks the tokens, so the features come second."""

    attention: Tensor  # (B, H, N), the class token's weights on the patches, in fp32
    features: Callable[[Tensor], Tensor]  # token rows (B * R, K) to (B * R, K, D)

    @classmethod
    def of(cls, attention: Tensor, features: Tensor) -> "TeacherOutput":
        """Makes one from the features of all tokens, (B, 1 + N, D)."""
        if features.shape[1] != 1 + attention.shape[-1]:
            raise UserError(
                f"There are {features.shape[1]} tokens for attention on {attention.shape[-1]} "
                "patches. Give a class token, and then one token for each patch."
            )
        return cls(attention, lambda rows: take(features, rows))

    def all_features(self) -> Tensor:
        """Returns the features of the class token and of every patch, (B, 1 + N, D)."""
        batch, _, patches = self.attention.shape
        rows = torch.arange(1 + patches, device=self.attention.device)
        return self.features(rows.expand(batch, -1))


@dataclass
class Crops:
    """A batch in the forms that the networks take. Each is made when it is first asked for."""

    inputs: Tensor  # normalised for the student, at the size of the crops
    normalise: Normalise
    student_size: tuple[int, int]

    @cached_property
    def for_student(self) -> Tensor:
        return resize(self.inputs, self.student_size)

    @cached_property
    def pixels(self) -> Tensor:
        """The crops at their own size, with values from 0 to 1."""
        return self.normalise.undo(self.inputs)


class TargetSource(nn.Module):
    """Gives an attention map, and then features, to the terms and the masker that name it."""

    width: int  # of its features

    def look_at(self, crops: Crops) -> TeacherOutput:
        raise NotImplementedError


def stored_key(source: str) -> str:
    """Returns the key under which a batch may hold a source's attention and all its features."""
    return source + STORED_SUFFIX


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
        self.scale = scale
        self.is_measured = False

    @compilable
    def forward(self, features: Tensor, rows: Tensor) -> Tensor:
        """Centres and scales `features` (B, K, D), which are those of the token rows (B, K)."""
        means = self.means[rows.clamp_max(1)]  # row 0 is the class token
        return (features - means) / self.deviations

    def measure(self, features: Tensor) -> None:
        """Sets the means and the deviations from all tokens of some images, (B, 1 + N, D)."""
        token_means = features.float().mean(0)
        self.means.copy_(torch.stack([token_means[0], token_means[1:].mean(0)]))

        deviations = features[:, 1:].float().std((0, 1), correction=0)
        median = deviations.median()
        has_outlier = deviations.max() > OUTLIER_DEVIATION * median
        should_scale = has_outlier if self.scale == "auto" else self.scale
        if should_scale and median > 0:
            self.deviations.copy_(deviations.clamp_min(LEAST_DEVIATION * median))
        else:
            self.deviations.fill_(1)
        self.is_measured = True

    def neutral_state(self) -> dict[str, Tensor]:
        """Returns a state under which the features stay as they are."""
        state = {"means": torch.zeros_like(self.means)}
        if self.scale:
            state["deviations"] = torch.ones_like(self.deviations)
        return state

    def _load_from_state_dict(self, state: dict, prefix: str, *args: Any) -> None:
        means = state.get(f"{prefix}means")
        if means is not None and means.any():
            self.is_measured = True
        super()._load_from_state_dict(state, prefix, *args)
