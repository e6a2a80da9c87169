"""Position tables, shaped (1, prefix tokens + rows * columns, D)."""

import torch
import torch.nn.functional as F
from mmpretrain.models.utils import build_2d_sincos_position_embedding
from torch import Tensor

Grid = tuple[int, int]  # rows and columns of patches


def sincos_positions(grid: Grid, width: int) -> Tensor:
    """Returns mmpretrain's fixed table, with a row for the class token."""
    # mmpretrain walks its grid column first, so it is given the axes swapped.
    return build_2d_sincos_position_embedding(grid[::-1], width, cls_token=True)


def resize_positions(table: Tensor, old: Grid, new: Grid, antialias: bool = False) -> Tensor:
    """Interpolates the patches' rows to a new grid. Those of the prefix tokens stay."""
    if tuple(old) == tuple(new):
        return table
    prefix_tokens = table.shape[1] - old[0] * old[1]
    image = table[:, prefix_tokens:].unflatten(1, old).permute(0, 3, 1, 2)
    image = F.interpolate(image.float(), new, mode="bicubic", antialias=antialias)
    patch_rows = image.to(table.dtype).flatten(2).transpose(1, 2)
    return torch.cat([table[:, :prefix_tokens], patch_rows], dim=1)
