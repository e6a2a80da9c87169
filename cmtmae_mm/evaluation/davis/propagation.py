"""DINO's label propagation, computed within each patch's neighbourhood."""

from collections.abc import Iterable, Iterator
from itertools import product

import torch
from torch import Tensor

RECENT_FRAMES = 7
RADIUS = 12
TOP_K = 5
TEMPERATURE = 0.1
TILE = 8  # queries of one tile share a matrix product with the window around it


def propagate(features: Iterable[Tensor], first_labels: Tensor) -> Iterator[Tensor]:
    """Soft labels (rows, columns, C) for each frame after the first.

    `features` yields unit vectors (rows, columns, D). Only the first frame and the most recent
    are kept, in a ring, so memory does not depend on the video's length.
    """
    frames = iter(features)
    first = next(frames)
    # With the frame axis inside the grid's, a window is a few long runs of memory.
    keys = first[:, :, None].repeat(1, 1, 1 + RECENT_FRAMES, 1)
    labels = first_labels[:, :, None].repeat(1, 1, 1 + RECENT_FRAMES, 1)
    for index, frame in enumerate(frames):
        filled = 1 + min(index, RECENT_FRAMES)
        predicted = _predict(frame, keys[:, :, :filled], labels[:, :, :filled])
        slot = 1 + index % RECENT_FRAMES
        keys[:, :, slot], labels[:, :, slot] = frame, predicted
        yield predicted


def _predict(frame: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
    rows, columns, context, classes = labels.shape
    y, x = torch.arange(rows, device=frame.device), torch.arange(columns, device=frame.device)
    far_y, far_x = (y[:, None] - y).abs() > RADIUS, (x[:, None] - x).abs() > RADIUS
    predicted = labels.new_empty(rows, columns, classes)
    for top, left in product(range(0, rows, TILE), range(0, columns, TILE)):
        tile = slice(top, top + TILE), slice(left, left + TILE)
        window = tuple(slice(max(0, at - RADIUS), at + TILE + RADIUS) for at in (top, left))
        far = far_y[tile[0], None, window[0], None] | far_x[None, tile[1], None, window[1]]
        cosine = frame[tile].flatten(0, 1) @ keys[window].flatten(0, 2).T
        cosine.view(*far.shape, context).masked_fill_(far[..., None], -torch.inf)
        best, which = cosine.topk(min(TOP_K, cosine.shape[1]))
        weights = (best / TEMPERATURE).softmax(1)
        mixed = (weights[..., None] * labels[window].flatten(0, 2)[which]).sum(1)
        predicted[tile] = mixed.view(*far.shape[:2], classes)
    return predicted
