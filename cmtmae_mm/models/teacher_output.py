"""What a network that sees the whole image offers: an attention map, then features on demand."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.models.blocks import attend
from cmtmae_mm.models.tokens import take


class TeacherOutput(NamedTuple):
    """The mask depends on the attention and picks the tokens, so the features come second."""

    attention: Tensor  # (B, H, N), the class token's weights on the patches, in fp32
    features: Callable[[Tensor], Tensor]  # token rows (B * R, K) to (B * R, K, D)

    def all_features(self) -> Tensor:
        batch, _, patches = self.attention.shape
        rows = torch.arange(1 + patches, device=self.attention.device)
        return self.features(rows.expand(batch, -1))


def last_block_output(
    x: Tensor,
    qkv: tuple[Tensor, ...],
    finish: Callable[[Tensor, Tensor], Tensor],
    registers: int = 0,
) -> TeacherOutput:
    """TeacherOutput from a last block's input `x`, which is finished only for the tokens asked for.

    `finish` maps some rows of `x` and their attention output to features.
    """
    q, k, v = qkv
    logits = (q[:, :1].detach().float() * k.detach()).sum(-1) * q.shape[-1] ** -0.5
    attention = logits.transpose(1, 2).softmax(-1)[..., 1 + registers :]

    def features(rows: Tensor) -> Tensor:
        rows = rows + registers * (rows > 0)
        if rows.numel() >= x.shape[0] * x.shape[1]:
            return take(finish(x, attend(q, k, v)), rows)
        per_image = rows.reshape(len(x), -1)
        queries = take(q.flatten(2), per_image).unflatten(-1, q.shape[2:])
        return finish(take(x, per_image), attend(queries, k, v)).view(*rows.shape, -1)

    return TeacherOutput(attention, features)


def stored_output(attention: Tensor, features: Tensor) -> TeacherOutput:
    return TeacherOutput(attention, lambda rows: take(features, rows))
