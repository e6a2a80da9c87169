"""Sampling errors, from resampling the photos."""

import numpy as np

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
