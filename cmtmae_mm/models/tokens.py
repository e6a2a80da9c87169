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
    """(B, C, height, width) to (B, N, patch_size * patch_size * C), in MAE's order."""
    tiles = images.unflatten(3, (-1, patch_size)).unflatten(2, (-1, patch_size))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def take(tokens: Tensor, rows: Tensor) -> Tensor:
    """Rows (B * R, K) of tokens (B, T, D), as (B * R, K, D). An image's R masks are adjacent."""
    images, length, width = tokens.shape
    first_rows = length * torch.arange(images, device=rows.device)
    index = rows.reshape(images, -1) + first_rows[:, None]
    return tokens.flatten(0, 1).index_select(0, index.flatten()).view(*rows.shape, width)


def with_class_token(patches: Tensor) -> Tensor:
    """The token rows of the class token and these patches."""
    return F.pad(patches + 1, (1, 0))


def without_registers(tokens: Tensor, variant: Variant) -> Tensor:
    """The class token, for which the patches' mean may stand in, and the patches."""
    if variant.class_token and not variant.registers:
        return tokens
    patches = tokens[:, variant.prefix_tokens :]
    first = tokens[:, :1] if variant.class_token else patches.mean(1, keepdim=True)
    return torch.cat([first, patches], dim=1)
