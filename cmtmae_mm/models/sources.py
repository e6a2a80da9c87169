"""The networks that see the whole image, what they offer, and the centring of their targets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.preprocessor import Normalise
from cmtmae_mm.models.tokens import resize, take, without_registers
from cmtmae_mm.runtime.compiling import compilable
from cmtmae_mm.runtime.kernels import attend
from cmtmae_mm.weights.spec import Variant


class TeacherOutput(NamedTuple):
    """The mask depends on the attention and picks the tokens, so the features come second."""

    attention: Tensor  # (B, H, N), the class token's weights on the patches, in fp32
    features: Callable[[Tensor], Tensor]  # token rows (B * R, K) to (B * R, K, D)

    @classmethod
    def of(cls, attention: Tensor, features: Tensor) -> "TeacherOutput":
        """From the features of all tokens, (B, 1 + N, D)."""
        if features.shape[1] != 1 + attention.shape[-1]:
            raise UserError(
                f"There are {features.shape[1]} tokens for attention on {attention.shape[-1]} "
                "patches. Give a class token, and then one token for each patch."
            )
        return cls(attention, lambda rows: take(features, rows))

    def all_features(self) -> Tensor:
        batch, _, patches = self.attention.shape
        rows = torch.arange(1 + patches, device=self.attention.device)
        return self.features(rows.expand(batch, -1))


def stored_key(source: str) -> str:
    """Under this key, a batch may hold that source's attention and all its features."""
    return f"{source}_outputs"


def class_attention(qkv: tuple[Tensor, ...], variant: Variant) -> Tensor:
    """The class token's weights on the patches, (B, H, N), or else those of their mean query."""
    q, k, _ = qkv
    query = q[:, :1] if variant.class_token else q[:, variant.registers :].mean(1, keepdim=True)
    logits = (query.detach().float() * k.detach()).sum(-1) * q.shape[-1] ** -0.5
    return logits.transpose(1, 2).softmax(-1)[..., variant.prefix_tokens :]


def last_block_output(
    x: Tensor, qkv: tuple[Tensor, ...], finish: Callable[[Tensor, Tensor], Tensor], variant: Variant
) -> TeacherOutput:
    """From a last block's input `x`, which is finished only for the tokens asked for.

    `finish` maps some rows of `x` and their attention output to features.
    """
    q, k, v = qkv

    def features(rows: Tensor) -> Tensor:
        if rows.numel() >= x.shape[0] * x.shape[1] or not variant.class_token:
            return take(without_registers(finish(x, attend(q, k, v)), variant), rows)
        per_image = (rows + variant.registers * (rows > 0)).reshape(len(x), -1)
        queries = take(q.flatten(2), per_image).unflatten(-1, q.shape[2:])
        return finish(take(x, per_image), attend(queries, k, v)).view(*rows.shape, -1)

    return TeacherOutput(class_attention(qkv, variant), features)


TEACHER, MOMENTUM = "teacher", "momentum"  # the names of the paper's two sources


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
        """From 0 to 1, at the size of the crops."""
        return self.normalise.undo(self.inputs)


class TargetSource(nn.Module):
    """Gives an attention map, and then features, to the terms and the masker that name it."""

    width: int  # of its features

    def look_at(self, crops: Crops) -> TeacherOutput:
        raise NotImplementedError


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
