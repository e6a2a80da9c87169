"""The one transformer block, which runs whole or for some tokens only."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cmtmae_mm.runtime.compiling import compilable
from cmtmae_mm.runtime.kernels import (
    Linear,
    attend,
    autocasts_to_bf16,
    linear_gelu,
    use_fast_linears,
)


class Block(nn.Module):
    """Takes over the layers of mmpretrain's `TransformerEncoderLayer`, so checkpoints fit both.

    `begin`, attention and `finish` make up `forward`, for callers that need only some tokens.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.ln1 = stock.ln1
        self.attn = Attention(stock.attn)
        self.ln2 = stock.ln2
        self.ffn = FeedForward(stock.ffn)
        use_fast_linears(self)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln1(x))
        return self.ffn(self.ln2(x), identity=x)

    @compilable
    def begin(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns the queries, keys and values of all tokens."""
        return self.attn.split_heads(self.ln1(x))

    @compilable
    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Runs the rest of the block for any tokens `x`, given their attention output."""
        x = x + self.attn.merge_heads(attended)
        return self.ffn(self.ln2(x), identity=x)

    @compilable
    def prompted(self, x: Tensor, prompt: Tensor) -> Tensor:
        """Runs the block for `x` alone. The `prompt`, not normed, gives further keys and values."""
        q, k, v = self.attn.split_heads(torch.cat([prompt, self.ln1(x)], dim=1))
        queries_of_x = q[:, prompt.shape[1] :]
        return self.finish(x, attend(queries_of_x, k, v))


class Attention(nn.Module):
    """Self-attention with the layers of mmpretrain's, under its names."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.num_heads = stock.num_heads
        self.head_dims = stock.head_dims
        self.qkv = stock.qkv
        self.proj = stock.proj
        self.out_drop = stock.out_drop
        self.gamma1 = stock.gamma1

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.split_heads(x)
        return self.merge_heads(attend(q, k, v))

    def split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        """Turns tokens (B, T, D) into queries, keys and values, each (B, T, H, D / H)."""
        return self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).unbind(2)

    def merge_heads(self, attended: Tensor) -> Tensor:
        """Turns the heads' outputs (B, T, H, D / H) into what the block adds to its tokens."""
        return self.out_drop(self.gamma1(self.proj(attended.flatten(2))))


class FeedForward(nn.Module):
    """The MLP with the layers of mmcv's `FFN`, under its names and with its arguments."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.layers = stock.layers
        self.dropout_layer = stock.dropout_layer
        self.gamma2 = stock.gamma2

    def forward(self, x: Tensor, identity: Tensor | None = None) -> Tensor:
        if identity is None:
            identity = x
        return identity + self.dropout_layer(self.gamma2(self._mlp(x)))

    def _mlp(self, x: Tensor) -> Tensor:
        """Without gradients, the first layer and GELU are one kernel."""
        # jit.trace runs with gradients and then without, and compares the two graphs.
        if self.training or torch.is_grad_enabled() or torch.jit.is_tracing():
            return self.layers(x)
        (widen, activation, _), narrow, _ = self.layers  # the other two are dropouts
        if type(widen) is not Linear or type(activation) is not nn.GELU:
            return self.layers(x)
        return narrow(linear_gelu(x, widen.weight, widen.bias, activation.approximate))


def adopt_blocks(layers: nn.ModuleList) -> None:
    """Puts a `Block` in the place of each of mmpretrain's."""
    for index, stock in enumerate(layers):
        layers[index] = Block(stock)


def as_stream(x: Tensor) -> Tensor:
    """Casts the first block's input under bf16 autocast, so residual sums move half the bytes."""
    return x.bfloat16() if autocasts_to_bf16(x) else x


def run_blocks(blocks: Iterable[Callable[[Tensor], Tensor]], x: Tensor, with_cp: bool) -> Tensor:
    """Runs them in turn. `with_cp` recomputes their activations in the backward pass."""
    for block in blocks:
        recompute = with_cp and x.requires_grad
        x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
    return x


def init_like_mae(module: nn.Module) -> None:
    """Gives Xavier weights and zero biases, taking a convolution as a linear layer."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight.view(len(layer.weight), -1))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
