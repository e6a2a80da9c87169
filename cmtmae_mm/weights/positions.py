"""Position tables, shaped (1, leading tokens + rows * columns, D)."""

import torch
import torch.nn.functional as F
from mmpretrain.models.utils import build_2d_sincos_position_embedding
from torch import Tensor

Grid = tuple[int, int]


def sincos_positions(grid: Grid, width: int) -> Tensor:
    """mmpretrain's table. It walks its grid column first, so it is given the axes swapped."""
    return build_2d_sincos_position_embedding(grid[::-1], width, cls_token=True)


def resize_positions(table: Tensor, old: Grid, new: Grid, antialias: bool = False) -> Tensor:
    if tuple(old) == tuple(new):
        return table
    leading = table.shape[1] - old[0] * old[1]
    image = table[:, leading:].unflatten(1, old).permute(0, 3, 1, 2)
    image = F.interpolate(image.float(), new, mode="bicubic", antialias=antialias).to(table.dtype)
    return torch.cat([table[:, :leading], image.flatten(2).transpose(1, 2)], dim=1)
