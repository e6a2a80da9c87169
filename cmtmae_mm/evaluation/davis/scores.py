"""Region similarity J and boundary accuracy F, as the official evaluator computes them."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.davis.videos import Video, first_mask, list_videos, read_object_mask

BOUNDARY_TOLERANCE = 0.008  # of the diagonal
RECALL_THRESHOLD = 0.5


def score_results(results: Path, root: Path, split: str = "val") -> dict[str, Any]:
    """Scores a folder of masks: each object over its frames, and then the mean of the objects."""
    by_object = {}  # J and F in each frame: (frames, 2)
    for video in list_videos(root, split):
        for number, scores in enumerate(_score_video(video, results / video.name), start=1):
            by_object[f"{video.name}_{number}"] = scores

    means = {name: scores.mean(0) for name, scores in by_object.items()}
    recalls = [(scores > RECALL_THRESHOLD).mean(0) for scores in by_object.values()]
    decays = [_decay(scores) for scores in by_object.values()]
    j_mean, f_mean = np.mean(list(means.values()), axis=0).tolist()
    j_recall, f_recall = np.mean(recalls, axis=0).tolist()
    j_decay, f_decay = np.mean(decays, axis=0).tolist()
    return {
        "J&F": (j_mean + f_mean) / 2,
        "J": j_mean,
        "F": f_mean,
        "J_recall": j_recall,
        "F_recall": f_recall,
        "J_decay": j_decay,
        "F_decay": f_decay,
        "objects": {name: {"J": float(j), "F": float(f)} for name, (j, f) in means.items()},
    }


def _score_video(video: Video, folder: Path) -> np.ndarray:
    """Returns J and F as (objects, frames, 2). The first and last frames are not scored."""
    if len(video.masks) < 3:
        raise UserError(f"{video.name} has {len(video.masks)} frames; scoring needs 3 or more.")
    first = first_mask(video)
    objects = int(first.max())
    annotations = video.masks[1:-1]
    scores = np.empty((objects, len(annotations), 2))
    for frame, annotation in enumerate(annotations):
        true_mask = read_object_mask(annotation, first.shape)
        guessed_mask = read_object_mask(folder / annotation.name, first.shape, objects)
        for index in range(objects):
            guess = guessed_mask == index + 1
            truth = true_mask == index + 1
            scores[index, frame] = region_similarity(guess, truth), boundary_accuracy(guess, truth)
    return scores


def _decay(scores: np.ndarray) -> np.ndarray:
    """Returns the first quarter's mean less the last's. Both quarters include their ends."""
    edges = np.floor(np.linspace(0, len(scores) - 1, 5) + 0.5).astype(int)
    first_quarter = scores[: edges[1] + 1]
    last_quarter = scores[edges[3] :]
    return first_quarter.mean(0) - last_quarter.mean(0)


def region_similarity(guess: np.ndarray, truth: np.ndarray) -> float:
    """Returns J, the intersection over union of two binary masks."""
    union = np.count_nonzero(guess | truth)
    return np.count_nonzero(guess & truth) / union if union else 1.0


def boundary_accuracy(guess: np.ndarray, truth: np.ndarray) -> float:
    """Returns F, the F-score of the boundary pixels that lie near the other mask's boundary."""
    guessed_boundary = _boundary(guess)
    true_boundary = _boundary(truth)
    if not guessed_boundary.any() and not true_boundary.any():
        return 1.0
    if not guessed_boundary.any() or not true_boundary.any():
        return 0.0
    precision = _within_tolerance(true_boundary)[guessed_boundary].mean()
    recall = _within_tolerance(guessed_boundary)[true_boundary].mean()
    return float(2 * precision * recall / (precision + recall)) if precision + recall else 0.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    """Marks the pixels that differ from their right, lower or lower-right neighbour."""
    padded = np.pad(mask, ((0, 1), (0, 1)), mode="edge")
    return (mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:])


def _within_tolerance(boundary: np.ndarray) -> np.ndarray:
    radius = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*boundary.shape))
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    disk = (y * y + x * x <= radius * radius).astype(np.uint8)
    return cv2.dilate(boundary.view(np.uint8), disk)
