"""Cutting images into patches, and picking tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cmtmae_mm.weights.spec import Variant


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    if images.shape[-2:] == tuple(size):
        return images
    return F.interpolate(images, size=size, mode="bicubic", antialias=True)


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """Turns (B, C, height, width) into (B, N, patch_size * patch_size * C), in MAE's order."""
    cut = images.unflatten(3, (-1, patch_size)).unflatten(2, (-1, patch_size))
    patches = cut.permute(0, 2, 4, 3, 5, 1)  # (B, rows, columns, patch_size, patch_size, C)
    return patches.flatten(3).flatten(1, 2)


def take(tokens: Tensor, rows: Tensor) -> Tensor:
    """Picks rows (B * R, K) of tokens (B, T, D), as (B * R, K, D).

    An image's R masks are adjacent.
    """
    batch, length, width = tokens.shape
    first_rows = length * torch.arange(batch, device=rows.device)
    flat_rows = rows.reshape(batch, -1) + first_rows[:, None]
    picked = tokens.flatten(0, 1).index_select(0, flat_rows.flatten())
    return picked.view(*rows.shape, width)


def with_class_token(patches: Tensor) -> Tensor:
    """Returns the token rows of the class token and these patches."""
    return F.pad(patches + 1, (1, 0))


def without_registers(tokens: Tensor, variant: Variant) -> Tensor:
    """Returns the class token, for which the patches' mean may stand in, and the patches."""
    if variant.class_token and not variant.registers:
        return tokens
    patches = tokens[:, variant.prefix_tokens :]
    class_token = tokens[:, :1] if variant.class_token else patches.mean(1, keepdim=True)
    return torch.cat([class_token, patches], dim=1)


def plain_layer_norm(tokens: Tensor) -> Tensor:
    """Layer-norms each token, without a learnt scale or shift."""
    return F.layer_norm(tokens, tokens.shape[-1:], eps=1e-6)
