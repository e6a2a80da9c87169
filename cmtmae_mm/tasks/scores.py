"""What the tasks' scores share: sampling errors, and figures against the threshold."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

RESAMPLES = 500
THRESHOLD_STEPS = 20


@dataclass
class TaskScores:
    """How good a model is on some photos. Figures are in percent, and higher is better."""

    figures: dict[str, Any]  # under the task's `headings`, with any `per_class` and `thresholds`
    wrongness: dict[int, float]  # of each photo's prediction, by its number; zero if it is right
    confusion: Tensor | None = None  # (truth, prediction); one more row and column are "nothing"
    resampled: dict[str, np.ndarray] = field(default_factory=dict)  # figures in each resample


def resamples(photos: int) -> np.ndarray:
    """Returns how often each resample holds each photo. Models that share photos share these."""
    shares = np.full(photos, 1 / photos)
    return np.random.default_rng(0).multinomial(photos, shares, RESAMPLES).astype(np.float32)


def sampling_error(resampled: np.ndarray) -> float | None:
    finite = resampled[np.isfinite(resampled)]
    return float(finite.std()) if len(finite) else None


def mean_ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Returns the mean in percent along the last axis, over the classes that occur."""
    with np.errstate(all="ignore"):
        return 100 * np.nansum(parts / wholes, -1) / (wholes > 0).sum(-1)


def percent(share: Any) -> float | None:
    return None if np.isnan(float(share)) else 100 * float(share)


class ThresholdCounts:
    """Counts, for each class by itself, what reaches each threshold and how much of it is right."""

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes
        self.truths = np.zeros(len(classes))
        self._counts = np.zeros((len(classes), THRESHOLD_STEPS, 2))  # the wrong and the right

    def add(self, labels: np.ndarray, scores: np.ndarray, is_right: np.ndarray) -> None:
        thresholds = np.arange(1, THRESHOLD_STEPS) / THRESHOLD_STEPS
        steps = np.searchsorted(thresholds, scores, "right")
        cells = 2 * (THRESHOLD_STEPS * labels + steps) + is_right
        self._counts += np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)

    def add_all(self, probabilities: np.ndarray, is_true: np.ndarray) -> None:
        """Adds photos or pixels, from two arrays of (classes, N)."""
        is_counted = probabilities >= 1 / THRESHOLD_STEPS
        self.add(np.nonzero(is_counted)[0], probabilities[is_counted], is_true[is_counted])
        self.truths += is_true.sum(1)

    def figures(self) -> dict[str, Any]:
        from_the_top = self._counts[:, :0:-1]
        reaching = from_the_top.cumsum(1)[:, ::-1]
        right = reaching[..., 1]
        with np.errstate(all="ignore"):
            precision = right / reaching.sum(2)
            recall = right / self.truths[:, None]
        per_class = {
            name: {
                "precision": list(map(percent, precision[label])),
                "recall": list(map(percent, recall[label])),
            }
            for label, name in enumerate(self.classes)
        }
        values = [step / THRESHOLD_STEPS for step in range(1, THRESHOLD_STEPS)]
        return {"values": values, "per_class": per_class}
