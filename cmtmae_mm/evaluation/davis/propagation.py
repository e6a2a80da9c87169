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
    # With the frame axis inside the grid's, each row of a window is one run of memory.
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
        far = far_y[window[0], None, tile[0], None] | far_x[None, window[1], None, tile[1]]
        queries, runs = frame[tile].flatten(0, 1).T.contiguous(), keys[window].flatten(1, 2)
        cosine = torch.bmm(runs, queries.expand(len(runs), -1, -1))
        best, which = _top(cosine.view(-1, context, queries.shape[1]), far.flatten(2).flatten(0, 1))
        weights = (best / TEMPERATURE).softmax(0)
        mixed = (weights[..., None] * labels[window].flatten(0, 2)[which]).sum(0)
        predicted[tile] = mixed.view(*far.shape[2:], classes)
    return predicted


def _top(cosine: Tensor, far: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's best near keys in (places, frames, queries), indexed over places and frames.

    They lie at the places with the best maxima, so only those places' frames are sorted.
    """
    places, frames, _ = cosine.shape
    near = cosine.amax(1).masked_fill_(far, -torch.inf).topk(min(TOP_K, places), dim=0).indices
    steps = torch.arange(frames, device=cosine.device)
    candidates = (near[:, None] * frames + steps[:, None]).flatten(0, 1)
    best, rank = cosine.flatten(0, 1).gather(0, candidates).topk(min(TOP_K, len(candidates)), dim=0)
    return best, candidates.gather(0, rank)
