"""Running mmpretrain's transformer block, whole or for some tokens only."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """(B, T, 3 * D) to queries, keys and values, each (B, T, H, D / H)."""
    return qkv.unflatten(-1, (3, heads, -1)).unbind(2)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Fused attention on the layout of `split_heads`, giving (B, queries, D)."""
    mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return mixed.transpose(1, 2).flatten(2)


def begin_block(block: Any, x: Tensor) -> tuple[Tensor, ...]:
    """A block up to its attention: the queries, keys and values."""
    return split_heads(block.attn.qkv(block.ln1(x)), block.attn.num_heads)


def finish_block(block: Any, x: Tensor, mixed: Tensor) -> Tensor:
    """The rest of a block, which treats each token alone."""
    x = x + block.attn.out_drop(block.attn.gamma1(block.attn.proj(mixed)))
    return block.ffn(block.ln2(x), identity=x)


def run_blocks(blocks: Iterable[Callable[[Tensor], Tensor]], x: Tensor, with_cp: bool) -> Tensor:
    for block in blocks:
        recompute = with_cp and x.requires_grad
        x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
    return x


def init_like_mae(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight.view(len(layer.weight), -1))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
