"""DINO's label propagation: from an encoder and videos to masks and animations."""

from collections.abc import Iterable, Iterator
from itertools import chain, product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.davis.videos import Video, first_mask, list_videos
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.outputs import OutputFolder, Outputs, output_folder
from cmtmae_mm.viz.masks import overlay_animation, palette_image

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


SHORT_SIDE, LONG_SIDE_MULTIPLE = 480, 64


def segment_videos(
    encoder: Encoder, root: Path, output: Path, split: str = "val", shrink: float = 1
) -> None:
    """Writes `output/VIDEO/FRAME.png` and `output/VIDEO.gif`.

    Args:
        shrink: Multiplies the protocol's frame size.
    """
    videos = list_videos(root, split)
    if output.resolve() == videos[0].masks[0].parents[1].resolve():
        raise UserError(f"{output} holds the annotations. Choose another -o.")
    names = [name for video in videos for name in (video.name, f"{video.name}.gif")]
    with output_folder(output, Outputs("davis", ".cmtmae.davis", tuple(names))) as folder:
        for video in videos:
            _write_video(segment(encoder, video, shrink), video, folder)


def _write_video(masks: Iterator[np.ndarray], video: Video, folder: OutputFolder) -> None:
    names = [f"{video.name}/{truth.name}" for truth in video.masks]
    for name, mask in zip(tqdm(names, video.name, leave=False, disable=None), masks, strict=True):
        with folder.write(name) as partial:
            palette_image(mask).save(partial, "PNG")
    with folder.write(f"{video.name}.gif") as partial:
        partial.write_bytes(overlay_animation(video.frames, [folder.path / name for name in names]))


@torch.no_grad()
def segment(encoder: Encoder, video: Video, shrink: float = 1) -> Iterator[np.ndarray]:
    shape = read_image(video.frames[0]).size[::-1]
    first, patch = first_mask(video, shape), encoder.spec.patch_size
    size = working_size(shape, patch, shrink)
    grid = size[0] // patch, size[1] // patch
    small = F.interpolate(torch.from_numpy(first)[None, None].float(), grid, mode="nearest-exact")
    labels = F.one_hot(small[0, 0].long(), int(first.max()) + 1).to(encoder.normalise.mean)
    features = (_features(encoder, path, shape, size).unflatten(0, grid) for path in video.frames)
    yield from chain([first], (_harden(soft, size, shape) for soft in propagate(features, labels)))


def working_size(shape: tuple[int, ...], patch: int, shrink: float = 1) -> tuple[int, int]:
    long = max(shape) * SHORT_SIDE // min(shape) // LONG_SIDE_MULTIPLE * LONG_SIDE_MULTIPLE
    short, long = (int(shrink * side) // patch * patch for side in (SHORT_SIDE, long))
    return (short, long) if shape[0] <= shape[1] else (long, short)


def _features(
    encoder: Encoder, path: Path, shape: tuple[int, ...], size: tuple[int, int]
) -> Tensor:
    frame = read_image(path)
    if frame.size[::-1] != shape:
        raise UserError(f"{path} is {frame.width}x{frame.height}, unlike its video's first frame.")
    pixels = torch.from_numpy(np.array(frame.resize(size[::-1], Image.Resampling.BILINEAR)))
    images = encoder.normalise(pixels.to(encoder.normalise.mean.device).permute(2, 0, 1)[None])
    return F.normalize(encoder(images)[0, encoder.spec.variant.prefix_tokens :], dim=-1)


def _harden(soft: Tensor, size: tuple[int, int], shape: tuple[int, ...]) -> np.ndarray:
    scores = F.interpolate(soft.permute(2, 0, 1)[None], size, mode="bilinear")
    low, high = scores.amin((2, 3), keepdim=True), scores.amax((2, 3), keepdim=True)
    rescaled = torch.where(high - low > 1e-6, (scores - low) / (high - low), scores)
    winners = rescaled.argmax(1, keepdim=True).byte()
    return F.interpolate(winners, shape, mode="nearest-exact")[0, 0].cpu().numpy()
