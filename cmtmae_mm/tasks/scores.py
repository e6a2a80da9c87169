"""What every task's scores need: sampling errors, and figures against the threshold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.errors import UserError, some

RESAMPLES, FEWEST_PHOTOS = 500, 5  # fewer photos cannot show their spread
RECALLS = np.linspace(0, 1, 101)  # at which COCO reads the precision
VALUES_AT_ONCE = 2**16  # which a core's cache holds


def resamples(photos: int) -> np.ndarray:
    """How often each resample holds each photo. Models that share the photos share these too."""
    shares = np.full(photos, 1 / photos)
    return np.random.default_rng(0).multinomial(photos, shares, RESAMPLES).astype(np.float32)


def error_of(resampled: np.ndarray) -> float | None:
    known = resampled[np.isfinite(resampled)]
    return float(known.std()) if len(known) else None


def mean_ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """In percent, along the last axis, over the classes that occur."""
    with np.errstate(all="ignore"):
        return 100 * np.nansum(parts / wholes, -1) / (wholes > 0).sum(-1)


def average_precision(scores: np.ndarray, right: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row of `weights`, the precision over the steps of recall. Ties step as one."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    hits, calls = (np.cumsum(w[:, order], 1, float)[:, ends] for w in (weights * right, weights))
    with np.errstate(all="ignore"):
        return (np.diff(hits, prepend=0) * hits / calls.clip(1)).sum(1) / hits[:, -1]


def coco_precision(
    right: np.ndarray, photos: np.ndarray, weights: np.ndarray, truths: np.ndarray
) -> np.ndarray:
    """COCO's AP of boxes, which are given from the surest on, for each row of `weights`.

    Args:
        right, photos: Whether each box is right, and which photo it is in.
        weights, truths: How often each photo counts, and how many true boxes that makes.
    """
    averages, step = np.full(len(weights), np.nan), max(1, VALUES_AT_ONCE // max(1, len(right)))
    for start in range(0, len(weights), step):
        counted = weights[start : start + step].take(photos, 1)
        # The precision peaks at the right boxes, so the others need no column.
        hits = np.cumsum(counted.compress(right, 1), 1, float)
        precision = hits / np.cumsum(counted, 1, float).compress(right, 1).clip(1)
        best = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        best = np.pad(best, ((0, 0), (0, 1)))  # for a recall that is never reached
        for row, total in enumerate(truths[start : start + step]):
            if total:
                places = np.searchsorted(hits[row] / total, RECALLS)
                averages[start + row] = best[row, places].mean()
    return averages


STEPS = 20
Threshold = float | Mapping[str, float] | None  # for all classes, or by their names


class ThresholdCounts:
    """For each class by itself: what scores at least each threshold, and how much is right."""

    def __init__(self, classes: list[str]) -> None:
        self.classes, self.truths = classes, np.zeros(len(classes))
        self._counts = np.zeros((len(classes), STEPS, 2))

    def add(self, labels: np.ndarray, scores: np.ndarray, right: np.ndarray) -> None:
        levels = np.searchsorted(np.arange(1, STEPS) / STEPS, scores, "right")
        cells = 2 * (STEPS * labels + levels) + right
        self._counts += np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)

    def add_all(self, probabilities: np.ndarray, truth: np.ndarray) -> None:
        """Both are (classes, N)."""
        kept = probabilities >= 1 / STEPS
        self.add(np.nonzero(kept)[0], probabilities[kept], truth[kept])
        self.truths += truth.sum(1)

    def figures(self) -> dict[str, Any]:
        above = self._counts[:, :0:-1].cumsum(1)[:, ::-1]
        with np.errstate(all="ignore"):
            shares = above[..., 1] / above.sum(2), above[..., 1] / self.truths[:, None]
        per_class = {
            name: {"precision": list(map(percent, precision)), "recall": list(map(percent, recall))}
            for name, precision, recall in zip(self.classes, *shares, strict=True)
        }
        return {"values": [step / STEPS for step in range(1, STEPS)], "per_class": per_class}


def percent(share: Any) -> float | None:
    return None if np.isnan(float(share)) else 100 * float(share)


def least_scores(threshold: Threshold, classes: list[str], first: int = 0) -> dict[int, float]:
    """By class number. One threshold holds for the classes from `first` on."""
    if threshold is None:
        return {}
    named = (
        threshold if isinstance(threshold, Mapping) else dict.fromkeys(classes[first:], threshold)
    )
    if unknown := named.keys() - set(classes):
        raise UserError(f"--threshold names {some(unknown)}; the model has {some(classes, 8)}.")
    if wrong := [
        value for value in named.values() if isinstance(value, str) or not 0 <= value <= 1
    ]:
        raise UserError(f"--threshold is {wrong[0]!r}; it must be a number between 0 and 1.")
    return {classes.index(name): value for name, value in named.items()}


def decide(probabilities: Tensor, least: dict[int, float]) -> tuple[Tensor, Tensor]:
    """The class along the first axis, and whether there is one.

    The likeliest of those that reach their threshold wins, and else the likeliest without one.
    """
    ranks = probabilities.clone() if least else probabilities
    for label, value in least.items():
        ranks[label] = torch.where(ranks[label] >= value, ranks[label] + 2, -1)
    best, labels = ranks.max(0)
    return labels, best >= 0
