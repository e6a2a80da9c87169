"""What a loaded model returns for one image."""

from typing import NamedTuple

import numpy as np


class Classification(NamedTuple):
    label: str | None  # None if no class reaches the threshold
    score: float  # its probability, or else the likeliest class's
    probabilities: dict[str, float]


class MultiLabelClassification(NamedTuple):
    labels: list[str]  # those that reach the threshold, the likeliest first
    scores: list[float]
    probabilities: dict[str, float]


class Segmentation(NamedTuple):
    mask: np.ndarray  # uint8 (height, width), of indices into the model's classes


class Detection(NamedTuple):
    boxes: np.ndarray  # (N, 4) as left, top, right and bottom in pixels, the surest first
    labels: list[str]
    scores: np.ndarray
    masks: list[dict] | None  # in COCO's run lengths, from Mask R-CNN
