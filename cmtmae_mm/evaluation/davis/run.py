"""From an encoder and videos to masks and overlay animations."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.davis.propagation import propagate
from cmtmae_mm.evaluation.davis.videos import Video, first_mask, list_videos
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.viz.masks import palette_image, write_overlay
from cmtmae_mm.weights.atomic import atomic_write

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
    for video in videos:
        paths = [output / video.name / mask.name for mask in video.masks]
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        shown = tqdm(paths, video.name, leave=False, disable=None)
        for path, mask in zip(shown, segment(encoder, video, shrink), strict=True):
            with atomic_write(path) as partial:
                palette_image(mask).save(partial, "PNG")
        write_overlay(output / f"{video.name}.gif", video.frames, paths)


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
