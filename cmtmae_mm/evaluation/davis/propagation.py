"""DINO's label propagation: from an encoder and videos to masks and animations.

Each patch of a frame takes the labels of the most similar patches near its place, in the first
frame and the most recent ones. Those frames are its context.
"""

from collections.abc import Iterable, Iterator
from itertools import product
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

# DINO's protocol.
SHORT_SIDE = 480
LONG_SIDE_MULTIPLE = 64
RECENT_FRAMES = 7
NEIGHBOURHOOD_RADIUS = 12  # in patches
TOP_K = 5
AFFINITY_TEMPERATURE = 0.1

# A square of this many patches a side shares one matrix product with its surroundings.
QUERY_SQUARE = 8


def segment_videos(
    encoder: Encoder, root: Path, output: Path, split: str = "val", shrink: float = 1
) -> None:
    """Writes `output/VIDEO/FRAME.png` and `output/VIDEO.gif`.

    Args:
        shrink: Multiplies the protocol's frame size.
    """
    videos = list_videos(root, split)
    annotations = videos[0].masks[0].parents[1]
    if output.resolve() == annotations.resolve():
        raise UserError(f"{output} holds the annotations. Choose another -o.")
    names = tuple(name for video in videos for name in (video.name, f"{video.name}.gif"))
    with output_folder(output, Outputs("davis", ".cmtmae.davis", names)) as folder:
        for video in videos:
            _write_video(_segment(encoder, video, shrink), video, folder)


def _write_video(masks: Iterator[np.ndarray], video: Video, folder: OutputFolder) -> None:
    names = [f"{video.name}/{annotation.name}" for annotation in video.masks]
    progress = tqdm(names, desc=video.name, leave=False, disable=None)
    for name, mask in zip(progress, masks, strict=True):
        with folder.write(name) as partial:
            palette_image(mask).save(partial, "PNG")
    animation = overlay_animation(video.frames, [folder.path / name for name in names])
    with folder.write(f"{video.name}.gif") as partial:
        partial.write_bytes(animation)


# One video.


@torch.no_grad()
def _segment(encoder: Encoder, video: Video, shrink: float) -> Iterator[np.ndarray]:
    """Yields a mask for each frame. The first is the annotation."""
    width, height = read_image(video.frames[0]).size
    frame_size = height, width
    given_mask = first_mask(video, frame_size)
    yield given_mask

    patch_size = encoder.spec.patch_size
    input_size = working_size(frame_size, patch_size, shrink)
    grid = input_size[0] // patch_size, input_size[1] // patch_size
    first_labels = _one_hot_on_grid(given_mask, grid).to(encoder.normalise.mean)
    features = (
        _patch_features(encoder, path, frame_size, input_size).unflatten(0, grid)
        for path in video.frames
    )
    for soft_labels in propagate(features, first_labels):
        yield _to_mask(soft_labels, input_size, frame_size)


def working_size(
    frame_size: tuple[int, int], patch_size: int, shrink: float = 1
) -> tuple[int, int]:
    """Returns the height and width at which the encoder sees a frame."""

    def in_whole_patches(side: int) -> int:
        return int(shrink * side) // patch_size * patch_size

    long_side = max(frame_size) * SHORT_SIDE // min(frame_size)
    long_side -= long_side % LONG_SIDE_MULTIPLE
    height, width = frame_size
    if height <= width:
        return in_whole_patches(SHORT_SIDE), in_whole_patches(long_side)
    return in_whole_patches(long_side), in_whole_patches(SHORT_SIDE)


def _one_hot_on_grid(mask: np.ndarray, grid: tuple[int, int]) -> Tensor:
    numbers = torch.from_numpy(mask)[None, None].float()
    on_grid = F.interpolate(numbers, grid, mode="nearest-exact")[0, 0]
    return F.one_hot(on_grid.long(), int(mask.max()) + 1)


def _patch_features(
    encoder: Encoder, path: Path, frame_size: tuple[int, int], input_size: tuple[int, int]
) -> Tensor:
    """Returns a unit vector for each patch of a frame."""
    frame = read_image(path)
    if (frame.height, frame.width) != frame_size:
        raise UserError(f"{path} is {frame.width}x{frame.height}, unlike its video's first frame.")
    height, width = input_size
    resized = frame.resize((width, height), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(resized)).to(encoder.normalise.mean.device)
    (tokens,) = encoder(encoder.normalise(pixels.permute(2, 0, 1)[None]))
    return F.normalize(tokens[encoder.spec.variant.prefix_tokens :], dim=-1)


def _to_mask(
    soft_labels: Tensor, input_size: tuple[int, int], frame_size: tuple[int, int]
) -> np.ndarray:
    """Gives each pixel its best object, once each object's scores are stretched from 0 to 1."""
    scores = F.interpolate(soft_labels.permute(2, 0, 1)[None], input_size, mode="bilinear")
    low = scores.amin((2, 3), keepdim=True)
    high = scores.amax((2, 3), keepdim=True)
    stretched = torch.where(high - low > 1e-6, (scores - low) / (high - low), scores)
    winners = stretched.argmax(1, keepdim=True).byte()
    return F.interpolate(winners, frame_size, mode="nearest-exact")[0, 0].cpu().numpy()


# The propagation itself.


def propagate(features: Iterable[Tensor], first_labels: Tensor) -> Iterator[Tensor]:
    """Yields soft labels (rows, columns, classes) for each frame after the first.

    `features` yields unit vectors (rows, columns, D). Only the context is kept, with the recent
    frames in a ring, so memory does not depend on the video's length.
    """
    frames = iter(features)
    # With the context's axis inside the grid's, each row of a region is one run of memory.
    keys = next(frames)[:, :, None].repeat(1, 1, 1 + RECENT_FRAMES, 1)
    labels = first_labels[:, :, None].repeat(1, 1, 1 + RECENT_FRAMES, 1)
    for index, frame in enumerate(frames):
        context = 1 + min(index, RECENT_FRAMES)
        predicted = _predict_frame(frame, keys[:, :, :context], labels[:, :, :context])
        slot = 1 + index % RECENT_FRAMES
        keys[:, :, slot] = frame
        labels[:, :, slot] = predicted
        yield predicted


def _predict_frame(frame: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
    """Labels a frame square by square. `keys` and `labels` are (rows, columns, context, ...)."""
    rows, columns, _, classes = labels.shape
    far_rows = _are_far_apart(rows, frame.device)
    far_columns = _are_far_apart(columns, frame.device)
    predicted = labels.new_empty(rows, columns, classes)
    for top, left in product(range(0, rows, QUERY_SQUARE), range(0, columns, QUERY_SQUARE)):
        query_rows, key_rows = _span_and_surroundings(top)
        query_columns, key_columns = _span_and_surroundings(left)
        is_far = (
            far_rows[key_rows, None, query_rows, None]
            | far_columns[None, key_columns, None, query_columns]
        )
        predicted[query_rows, query_columns] = _predict_square(
            queries=frame[query_rows, query_columns],
            keys=keys[key_rows, key_columns],
            labels=labels[key_rows, key_columns],
            is_far=is_far,
        )
    return predicted


def _are_far_apart(length: int, device: torch.device) -> Tensor:
    places = torch.arange(length, device=device)
    return (places[:, None] - places).abs() > NEIGHBOURHOOD_RADIUS


def _span_and_surroundings(start: int) -> tuple[slice, slice]:
    stop = start + QUERY_SQUARE
    surroundings = slice(max(0, start - NEIGHBOURHOOD_RADIUS), stop + NEIGHBOURHOOD_RADIUS)
    return slice(start, stop), surroundings


def _predict_square(queries: Tensor, keys: Tensor, labels: Tensor, is_far: Tensor) -> Tensor:
    """Mixes the labels of each query's best keys.

    Args:
        is_far: (key rows, key columns, query rows, query columns), true for a key out of reach.
    """
    key_rows, key_columns, context, _ = keys.shape
    places = key_rows * key_columns
    query_matrix = queries.flatten(0, 1).T.contiguous()
    cosines = torch.bmm(keys.flatten(1, 2), query_matrix.expand(key_rows, -1, -1))
    best_cosines, best_keys = _best_keys(
        cosines.view(places, context, -1), is_far.reshape(places, -1)
    )
    weights = (best_cosines / AFFINITY_TEMPERATURE).softmax(0)
    mixed = (weights[..., None] * labels.flatten(0, 2)[best_keys]).sum(0)
    return mixed.unflatten(0, queries.shape[:2])


def _best_keys(cosines: Tensor, is_far: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the cosines of each query's best near keys, and their indices in (places * context).

    `cosines` is (places, context, queries). The best keys lie at the places with the best maxima,
    so only those places' frames are sorted.
    """
    places, context, _ = cosines.shape
    place_maxima = cosines.amax(1).masked_fill_(is_far, -torch.inf)
    best_places = place_maxima.topk(min(TOP_K, places), dim=0).indices
    frames = torch.arange(context, device=cosines.device)
    candidates = (best_places[:, None] * context + frames[:, None]).flatten(0, 1)
    candidate_cosines = cosines.flatten(0, 1).gather(0, candidates)
    best = candidate_cosines.topk(min(TOP_K, len(candidates)), dim=0)
    return best.values, candidates.gather(0, best.indices)
