"""Region similarity J and boundary accuracy F."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.davis.videos import Video, first_mask, list_videos, read_mask

BOUNDARY_TOLERANCE = 0.008  # of the diagonal


def score_results(results: Path, root: Path, split: str = "val") -> dict[str, Any]:
    """Means over frames, then over objects."""
    objects = {}
    for video in list_videos(root, split):
        for number, frames in enumerate(_score_video(video, results / video.name), 1):
            objects[f"{video.name}_{number}"] = frames
    j, f = np.mean([frames.mean(0) for frames in objects.values()], axis=0).tolist()
    recall = np.mean([(frames > 0.5).mean(0) for frames in objects.values()], axis=0).tolist()
    decay = np.mean([_decay(frames) for frames in objects.values()], axis=0).tolist()
    return {
        "J&F": (j + f) / 2,
        "J": j,
        "F": f,
        "J_recall": recall[0],
        "F_recall": recall[1],
        "J_decay": decay[0],
        "F_decay": decay[1],
        "objects": {
            name: dict(zip("JF", frames.mean(0).tolist(), strict=True))
            for name, frames in objects.items()
        },
    }


def _score_video(video: Video, folder: Path) -> np.ndarray:
    """(objects, frames, 2). The first and last frames are not scored."""
    if len(video.masks) < 3:
        raise UserError(f"{video.name} has {len(video.masks)} frames; scoring needs 3 or more.")
    first = first_mask(video)
    objects, scores = int(first.max()), []
    for path in video.masks[1:-1]:
        truth = read_mask(path, first.shape)
        guess = read_mask(folder / path.name, first.shape, objects)
        pairs = ((guess == number, truth == number) for number in range(1, objects + 1))
        scores.append([(region_similarity(*pair), boundary_accuracy(*pair)) for pair in pairs])
    return np.array(scores).swapaxes(0, 1)


def _decay(frames: np.ndarray) -> np.ndarray:
    """The first quarter's mean less the last's. As in the evaluator, both include their ends."""
    edges = np.floor(np.linspace(0, len(frames) - 1, 5) + 0.5).astype(int)
    return frames[: edges[1] + 1].mean(0) - frames[edges[3] :].mean(0)


def region_similarity(guess: np.ndarray, truth: np.ndarray) -> float:
    union = np.count_nonzero(guess | truth)
    return np.count_nonzero(guess & truth) / union if union else 1.0


def boundary_accuracy(guess: np.ndarray, truth: np.ndarray) -> float:
    guess, truth = _boundary(guess), _boundary(truth)
    if not guess.any() or not truth.any():
        return float(guess.any() == truth.any())
    radius = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*truth.shape))
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    disk = (y * y + x * x <= radius * radius).astype(np.uint8)
    precision = cv2.dilate(truth.view(np.uint8), disk)[guess].mean()
    recall = cv2.dilate(guess.view(np.uint8), disk)[truth].mean()
    return float(2 * precision * recall / (precision + recall)) if precision + recall else 0.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    """Pixels that differ from their right, lower or lower-right neighbour."""
    padded = np.pad(mask, ((0, 1), (0, 1)), mode="edge")
    return (mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:])
