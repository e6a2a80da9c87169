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
        defaults: dict[str, Any] = {"out_type": "featmap", "learn_positions": True}
        super().__init__(**(defaults | options))
        for index, block in enumerate(self.layers):
            block.window_size = 0 if index in global_blocks else window_size
            rows, columns = (window_size, window_size) if block.window_size else self.grid
            width = block.attn.head_dims
            is_trained = block.attn.qkv.weight.requires_grad
            block.rel_pos_rows = nn.Parameter(torch.zeros(2 * rows - 1, width), is_trained)
            block.rel_pos_columns = nn.Parameter(torch.zeros(2 * columns - 1, width), is_trained)

    def _not_pretrained(self) -> tuple[str, ...]:
        tables = [f"layers.{index}.rel_pos_" for index in range(self.num_layers)]
        return (*super()._not_pretrained(), *tables)

    def _run_block(self, block: nn.Module, x: Tensor, grid: Grid) -> Tensor:
        run = _run_in_windows if block.window_size else _run_globally
        return run_blocks([partial(run, block, grid)], x, self.with_cp)


def _run_globally(block: Any, grid: Grid, x: Tensor) -> Tensor:
    return block.finish(x, _attend_in(block, block.ln1(x), grid))


def _run_in_windows(block: Any, grid: Grid, x: Tensor) -> Tensor:
    """Runs a block on the patches of each window. The tokens before the patches skip it."""
    size = block.window_size
    rows, columns = grid
    prefix, patches = x.tensor_split([x.shape[1] - rows * columns], dim=1)

    normed = block.ln1(patches).unflatten(1, grid)  # (B, rows, columns, D)
    padded = F.pad(normed, (0, 0, 0, -columns % size, 0, -rows % size))
    # (B, windows down, windows across, size, size, D)
    windows = padded.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)
    attended = _attend_in(block, windows.flatten(3, 4).flatten(0, 2), (size, size))

    attended = attended.reshape(windows.shape).transpose(2, 3).reshape(padded.shape)
    attended = attended[:, :rows, :columns].flatten(1, 2)
    return torch.cat([prefix, block.finish(patches, attended)], dim=1)


def _attend_in(block: Any, tokens: Tensor, grid: Grid) -> Tensor:
    tables = (block.rel_pos_rows, block.rel_pos_columns)
    return relative_attention(block.attn.split_heads(tokens), grid, tables)


def relative_attention(
    qkv: tuple[Tensor, ...], grid: Grid, tables: tuple[Tensor, Tensor]
) -> Tensor:
    """Attends with q . R_rows[dy] + q . R_columns[dx] added to the logits between patches.

    That bias is a dot product too: of the query's score for every row and column with the key's
    one-hot row and column. Appending those to q and k avoids a (T, T) bias for each head.
    `qkv` is (B, T, H, D / H) each; tokens before the patches get no bias.
    """
    q, k, v = qkv
    row_table, column_table = tables
    batch, tokens, heads, width = q.shape
    rows, columns = grid
    prefix_tokens = tokens - rows * columns

    patch_queries = q[:, prefix_tokens:].unflatten(1, grid)
    row_scores = torch.einsum("byxhd,ykd->byxhk", patch_queries, _by_offset(row_table, rows))
    column_scores = torch.einsum(
        "byxhd,xkd->byxhk", patch_queries, _by_offset(column_table, columns)
    )
    scores = torch.cat([row_scores, column_scores], dim=-1).flatten(1, 2)

    index = torch.arange(rows * columns, device=q.device)
    one_hot_rows = F.one_hot(index // columns, rows)
    one_hot_columns = F.one_hot(index % columns, columns)
    one_hot_places = torch.cat([one_hot_rows, one_hot_columns], dim=-1)[None, :, None]

    # Fused kernels want one width for q, k and v, and a multiple of 8.
    padding = -(width + rows + columns) % 8

    def append(base: Tensor, extra: Tensor) -> Tensor:
        extra = F.pad(extra.to(base), (0, padding, 0, 0, prefix_tokens, 0))
        return torch.cat([base, extra.expand(batch, -1, heads, -1)], dim=-1)

    q = append(q * width**-0.5, scores)
    k = append(k, one_hot_places)
    v = F.pad(v, (0, q.shape[-1] - width))
    return attend(q, k, v, scale=1.0)[..., :width].flatten(2)


def _by_offset(table: Tensor, size: int) -> Tensor:
    """Returns the table's row for each query's and key's coordinate, (size, size, D / H)."""
    offsets = 2 * size - 1
    if len(table) != offsets:
        table = resize_offsets(table, offsets)
    coordinates = torch.arange(size, device=table.device)
    return table[coordinates[:, None] - coordinates + size - 1]


def resize_offsets(table: Tensor, offsets: int) -> Tensor:
    """Interpolates a table of relative positions to this many rows."""
    return F.interpolate(table.T[None], offsets, mode="linear")[0].T


@MODELS.register_module()
class SimplePyramid(nn.Module):
    """Five maps, at 4, 2, 1, 1/2 and 1/4 times the size of the backbone's last one."""

    def __init__(self, in_channels: int, out_channels: int = 256) -> None:
        super().__init__()
        full, half, quarter = in_channels, in_channels // 2, in_channels // 4

        def upsample(channels: int, new_channels: int) -> nn.Module:
            return nn.ConvTranspose2d(channels, new_channels, kernel_size=2, stride=2)

        def project(channels: int) -> list[nn.Module]:
            return [
                nn.Conv2d(channels, out_channels, 1, bias=False),
                LayerNorm2d(out_channels, eps=1e-6),
                nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
                LayerNorm2d(out_channels, eps=1e-6),
            ]

        four_times = nn.Sequential(
            upsample(full, half),
            LayerNorm2d(half, eps=1e-6),
            nn.GELU(),
            upsample(half, quarter),
            *project(quarter),
        )
        twice = nn.Sequential(upsample(full, half), *project(half))
        same_size = nn.Sequential(*project(full))
        halved = nn.Sequential(nn.MaxPool2d(2), *project(full))
        self.levels = nn.ModuleList([four_times, twice, same_size, halved])

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        levels = [level(maps[-1]) for level in self.levels]
        coarsest = F.max_pool2d(levels[-1], kernel_size=1, stride=2)
        return (*levels, coarsest)
