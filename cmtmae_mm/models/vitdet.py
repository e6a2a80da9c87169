"""ViTDet's parts for the detection benchmark: the windowed ViT and the simple feature pyramid."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmpretrain.models.utils import LayerNorm2d
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.blocks import run_blocks
from cmtmae_mm.runtime.kernels import attend
from cmtmae_mm.weights.positions import Grid


def relative_attention(
    qkv: tuple[Tensor, ...], grid: Grid, tables: tuple[Tensor, Tensor]
) -> Tensor:
    """Adds q . R_rows[dy] + q . R_columns[dx] to the logits between patches.

    That bias is a dot product too: of the query's score for every row and column with the key's
    one-hot row and column. Appending those to q and k avoids a (T, T) bias for each head.
    `qkv` is (B, T, H, d) each; tokens before the patches get no bias.
    """
    q, k, v = qkv
    (batch, tokens, heads, width), (rows, columns) = q.shape, grid
    leading = tokens - rows * columns
    patches = q[:, leading:].unflatten(1, grid)
    by_row = torch.einsum("byxhd,ykd->byxhk", patches, _by_offset(tables[0], rows))
    by_column = torch.einsum("byxhd,xkd->byxhk", patches, _by_offset(tables[1], columns))
    index = torch.arange(rows * columns, device=q.device)
    place = torch.cat([F.one_hot(index // columns, rows), F.one_hot(index % columns, columns)], -1)

    def widen(base: Tensor, extra: Tensor) -> Tensor:
        # Fused kernels want one width for q, k and v, and a multiple of 8.
        extra = F.pad(extra.to(base), (0, -(width + rows + columns) % 8, 0, 0, leading, 0))
        return torch.cat([base, extra.expand(batch, -1, heads, -1)], dim=-1)

    q = widen(q * width**-0.5, torch.cat([by_row, by_column], dim=-1).flatten(1, 2))
    k = widen(k, place[None, :, None])
    v = F.pad(v, (0, q.shape[-1] - width))
    return attend(q, k, v, scale=1.0)[..., :width].flatten(2)


def _by_offset(table: Tensor, size: int) -> Tensor:
    """(size, size, d): the table's row for each query and key coordinate."""
    if len(table) != 2 * size - 1:
        table = F.interpolate(table.T[None], 2 * size - 1, mode="linear")[0].T
    steps = torch.arange(size, device=table.device)
    return table[steps[:, None] - steps + size - 1]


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


@MODELS.register_module()
class SimplePyramid(nn.Module):
    """Five maps, at 4, 2, 1, 1/2 and 1/4 times the size of the backbone's last one."""

    def __init__(self, in_channels: int, out_channels: int = 256) -> None:
        super().__init__()
        full, half, quarter = in_channels, in_channels // 2, in_channels // 4

        def double(narrow_from: int, to: int) -> nn.Module:
            return nn.ConvTranspose2d(narrow_from, to, kernel_size=2, stride=2)

        def project(channels: int) -> list[nn.Module]:
            return [
                nn.Conv2d(channels, out_channels, 1, bias=False),
                LayerNorm2d(out_channels, eps=1e-6),
                nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
                LayerNorm2d(out_channels, eps=1e-6),
            ]

        finest = [double(full, half), LayerNorm2d(half, eps=1e-6), nn.GELU(), double(half, quarter)]
        self.levels = nn.ModuleList(
            [
                nn.Sequential(*finest, *project(quarter)),
                nn.Sequential(double(full, half), *project(half)),
                nn.Sequential(*project(full)),
                nn.Sequential(nn.MaxPool2d(2), *project(full)),
            ]
        )

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        levels = [level(maps[-1]) for level in self.levels]
        return (*levels, F.max_pool2d(levels[-1], kernel_size=1, stride=2))
