"""The backbone for detection."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.downstream.relative_attention import relative_attention
from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.blocks import run_blocks
from cmtmae_mm.weights.positions import Grid


@MODELS.register_module()
class WindowedViT(CMTMAEViT):
    """ViTDet's ViT: attention within windows except in `global_blocks`, with relative positions.

    The class token and registers are kept, and attend in the global blocks. So with
    `window_size=0`, and the relative positions at their initial zero, this is exactly the
    pre-trained encoder.
    """

    def __init__(
        self, window_size: int = 14, global_blocks: Sequence[int] = (2, 5, 8, 11), **options: Any
    ) -> None:
        super().__init__(**{"out_type": "featmap", "learn_positions": True, **options})
        for index, block in enumerate(self.layers):
            block.window_size = 0 if index in global_blocks else window_size
            rows, columns = (window_size, window_size) if block.window_size else self.grid
            width, learns = block.attn.head_dims, block.attn.qkv.weight.requires_grad
            block.rel_pos_rows = nn.Parameter(torch.zeros(2 * rows - 1, width), learns)
            block.rel_pos_columns = nn.Parameter(torch.zeros(2 * columns - 1, width), learns)

    def _not_pretrained(self) -> tuple[str, ...]:
        tables = (f"layers.{index}.rel_pos_" for index in range(self.num_layers))
        return (*super()._not_pretrained(), *tables)

    def _run_block(self, block: nn.Module, x: Tensor, grid: Grid) -> Tensor:
        return run_blocks([partial(_windowed_block, block, grid)], x, self.with_cp)


def _windowed_block(block: Any, grid: Grid, x: Tensor) -> Tensor:
    def attention(tokens: Tensor, grid: Grid) -> Tensor:
        qkv = block.attn.split_heads(tokens)
        return relative_attention(qkv, grid, (block.rel_pos_rows, block.rel_pos_columns))

    if not (size := block.window_size):
        return block.finish(x, attention(block.ln1(x), grid))
    rows, columns = grid
    prefix, patches = x.tensor_split([x.shape[1] - rows * columns], dim=1)
    padded = F.pad(
        block.ln1(patches).unflatten(1, grid), (0, 0, 0, -columns % size, 0, -rows % size)
    )
    windows = padded.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)
    mixed = attention(windows.flatten(3, 4).flatten(0, 2), (size, size))
    mixed = mixed.reshape(windows.shape).transpose(2, 3).reshape(padded.shape)[:, :rows, :columns]
    return torch.cat([prefix, block.finish(patches, mixed.flatten(1, 2))], dim=1)
