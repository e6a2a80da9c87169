"""What a network that sees the whole image offers: an attention map, then features on demand."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.tokens import take, without_registers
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


def is_stored_output(key: str) -> bool:
    return key.endswith("_outputs")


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
