"""One mask from the predictions for its tiles."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.structures import PixelData

from cmtmae_mm.downstream.scores.thresholds import decide
from cmtmae_mm.downstream.tiling.windows import Window

MOST_KEPT = 2**27  # of a photo's probabilities, where they are wanted


def stitch_masks(
    rows: list[list[Window]],
    run: Callable[[Window], Any],
    classes: int,
    least: dict[int, float],
    keeps_scores: bool,
) -> Any:
    """Each tile's probabilities fade out to its edges. One row of tiles is held at a time."""
    *_, width, height = rows[-1][-1]
    mask = torch.zeros(1, height, width, dtype=torch.uint8)
    keeps = keeps_scores and classes * mask.numel() <= MOST_KEPT
    carried, kept = torch.zeros(classes, 0, width), []
    for row, end in zip(rows, [*(row[0].top for row in rows[1:]), height], strict=True):
        top = row[0].top
        strip = F.pad(carried, (0, 0, 0, row[0].bottom - top - carried.shape[1]))
        for tile in row:
            own = (sample := run(tile)).seg_logits.data.softmax(0)
            down, across = (torch.bartlett_window(n + 2, False)[1:-1] ** 2 for n in own.shape[1:])
            strip[..., tile.left : tile.right] += own * down[:, None] * across
        done, carried = strip.tensor_split([end - top], dim=1)
        mask[0, top:end] = decide(done := done / done.sum(0), least)[0]
        kept += [done.log().half()] if keeps else []
    logits = {"seg_logits": PixelData(data=torch.cat(kept, 1))} if keeps else {}
    return type(sample)(pred_sem_seg=PixelData(data=mask), **logits)
