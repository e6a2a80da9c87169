"""Attention with ViTDet's decomposed relative positions, on the fused kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
