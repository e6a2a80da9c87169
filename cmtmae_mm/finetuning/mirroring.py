"""Finds classes that mirroring would mix, such as `left` and `right`.

Any description of a picture is the sum of an even part, which mirroring keeps, and an odd part,
whose sign it turns. A model that trains on mirrored photos can use only the even part. So two
classes need their sides if the odd part tells them apart, and the even part does clearly worse.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS

from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.tasks.config_parts import ModelChoices
from cmtmae_mm.tasks.views import NO_LABEL, View
from cmtmae_mm.weights.starts import read_start

OPPOSITE_WORDS = {"left": "right", "Left": "Right", "LEFT": "RIGHT"}
FALSE_ALARMS = 0.01  # at most, among the sets whose photos favour no side
CLEARLY_WORSE = 1.5  # times as many errors, and two more
NEGLIGIBLE = 1e-3  # the length of a description that is zero but for rounding
DESCRIBED_SIDE = 64  # pixels
ANGLES = np.linspace(0, 2 * math.pi, 16, endpoint=False, dtype=np.float32)
SHARPNESS = 8  # an edge counts for an angle by this power of the cosine between them


class EvenAndOdd(NamedTuple):
    """The two parts of each kind of description of one view."""

    even: list[np.ndarray]
    odd: list[np.ndarray]


ViewGroup = dict[int, EvenAndOdd]  # the views that have one label, by their numbers


def mixed_by_mirroring(
    classes: list[str], views: Iterable[View], start: str, choices: ModelChoices
) -> str | None:
    """Names two classes that mirroring would mix, if there are any."""
    for name in classes:  # names tell even where the photos are too few to
        opposite = re.sub("|".join(OPPOSITE_WORDS), lambda word: OPPOSITE_WORDS[word[0]], name)
        if opposite != name and opposite in classes:
            return f"{name} and {opposite}"

    features = StartFeatures(start, choices)
    groups: dict[int, ViewGroup] = defaultdict(dict)
    for number, view in enumerate(views):
        parts = _even_and_odd(view, features)
        for label in view.labels:
            groups[label][number] = parts

    for first, second in _opposite_pairs(groups):
        names = [classes[label] for label in (first, second) if label > NO_LABEL]
        risk = FALSE_ALARMS / math.comb(len(groups), 2)
        if names and _differ_by_side(groups[first], groups[second], risk):
            return " and ".join(names) if len(names) == 2 else f"{names[0]} and what is unlabelled"
    return None


# Descriptions of a view.


class StartFeatures:
    """Describes whole photos by the start's features, which see what edges alone cannot."""

    def __init__(self, source: str, choices: ModelChoices) -> None:
        self.source = source
        self.choices = choices

    @cached_property
    def backbone(self) -> Any:
        if self.choices.spec.is_timm:
            start = {"type": "Pretrained", "checkpoint": self.source}
            backbone = MODELS.build(self.choices.backbone("maps") | {"init_cfg": start})
            backbone.init_weights()
        else:  # whose `init_weights` would print
            backbone = MODELS.build(self.choices.backbone("featmap"))
            backbone.load_pretrained(read_start(self.source), self.source)
        return backbone.to(best_device()).eval()

    @torch.no_grad()
    def __call__(self, views: list[View]) -> list[list[np.ndarray]]:
        """Returns for each view the mean of the last map, and the means of its two sides."""
        spec = self.choices.spec
        pixels = (np.stack([view.pixels for view in views]) / 255 - spec.mean) / spec.std
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2).float().to(best_device())
        halves = F.adaptive_avg_pool2d(self.backbone(images)[-1], (1, 2)).cpu().numpy()
        return [[pair.mean((1, 2)), pair.ravel()] for pair in halves]


def _even_and_odd(view: View, features: StartFeatures) -> EvenAndOdd:
    mirrored = view.mirrored()
    of_view = _plain_descriptions(view)
    of_mirrored = _plain_descriptions(mirrored)
    if view.is_input:
        view_features, mirrored_features = features([view, mirrored])
        of_view += view_features
        of_mirrored += mirrored_features
    return EvenAndOdd(
        even=list(map(np.add, of_view, of_mirrored)),
        odd=list(map(np.subtract, of_view, of_mirrored)),
    )


def _plain_descriptions(view: View) -> list[np.ndarray]:
    """Returns a view's colours and their layout, three accounts of its edges, and its place."""
    size = DESCRIBED_SIDE, DESCRIBED_SIDE
    bands = np.moveaxis(view.pixels, 2, 0)
    resized = [cv2.resize(band, size, interpolation=cv2.INTER_AREA) for band in bands]
    pixels = np.dstack(resized).astype(np.float32)
    colours = pixels.mean((0, 1))
    edges = _edges(pixels.mean(2))
    rising, falling = np.split(edges, 2, axis=2)
    lines = rising + falling  # whichever side is the brighter one
    return [
        np.append(colours, pixels.std((0, 1))),
        (_cells(pixels, 8) - colours).ravel(),
        np.sqrt(_cells(edges, 1)).ravel(),
        np.sqrt(_cells(lines, 4)).ravel(),
        _bends(lines),
        np.array(view.place),
    ]


def _edges(grey: np.ndarray) -> np.ndarray:
    """Returns how steeply each pixel's brightness rises towards each of ANGLES."""
    down, across = np.gradient(grey)
    strength = np.hypot(across, down)[..., None]
    slopes = across[..., None] * np.cos(ANGLES) + down[..., None] * np.sin(ANGLES)
    return strength * (slopes.clip(0) / strength.clip(1e-3)) ** SHARPNESS


def _bends(lines: np.ndarray) -> np.ndarray:
    """Returns how often each direction lies above or beside each other one, anywhere."""
    cells = _cells(lines, 16)
    cells = cells - cells.mean(2, keepdims=True)
    all_cells = (0, 1), (0, 1)
    counts = []
    for gap in (1, 2):
        counts.append(np.tensordot(cells[:-gap], cells[gap:], all_cells))
        counts.append(np.tensordot(cells[:, :-gap], cells[:, gap:], all_cells))
    return np.ravel(counts) / max(1.0, float(np.linalg.norm(counts)))


def _cells(planes: np.ndarray, count: int) -> np.ndarray:
    """Returns the means of square planes in a grid of `count` by `count` cells."""
    side = len(planes) // count
    return planes.reshape(count, side, count, side, -1).mean((1, 3))


# Telling two groups of views apart.


def _by_kind(descriptions: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Returns a matrix for each kind of description, from a list of all kinds for each row."""
    return [np.stack(rows) for rows in zip(*descriptions, strict=True)]


def _opposite_pairs(groups: dict[int, ViewGroup]) -> list[tuple[int, int]]:
    """Pairs each label with those whose mean odd part is nearest to the opposite of its own."""
    labels = sorted(groups)
    means = []
    for label in labels:
        odd = _by_kind([parts.odd for parts in groups[label].values()])
        means.append([rows.mean(0) for rows in odd])
    pairs = set()
    for directions in map(_unit, _by_kind(means)):
        for row, column in enumerate((directions @ directions.T).argmin(1)):
            if row != column:
                pairs.add((labels[min(row, column)], labels[max(row, column)]))
    return sorted(pairs, reverse=True)  # those of two classes come first


def _differ_by_side(first: ViewGroup, second: ViewGroup, risk: float) -> bool:
    """Whether odd parts tell two groups apart as chance would not, and even ones do worse."""
    only_first = [parts for number, parts in first.items() if number not in second]
    only_second = [parts for number, parts in second.items() if number not in first]
    count = min(len(only_first), len(only_second))
    if not count:
        return False
    examples = [(parts, 1) for parts in only_first[:count]]
    examples += [(parts, -1) for parts in only_second[:count]]
    Random(0).shuffle(examples)
    signs = np.array([sign for _, sign in examples])
    odd = _by_kind([parts.odd for parts, _ in examples])
    even = _by_kind([parts.even for parts, _ in examples])
    odd_errors = min(_errors(rows, signs) for rows in odd)
    even_errors = min(_errors(rows - rows.mean(0), signs) for rows in even)
    guesses = len(signs) - 1
    chance = sum(math.comb(guesses, errors) for errors in range(odd_errors + 1)) / 2**guesses
    return chance * len(odd) <= risk and even_errors >= CLEARLY_WORSE * odd_errors + 2


def _errors(rows: np.ndarray, signs: np.ndarray) -> int:
    """Counts the signs that a vote of the rows before, weighted by likeness, guesses wrongly.

    If the rows are as likely as their opposites, each guess is an independent toss of a coin.
    """
    directions = _unit(rows)
    votes = np.tril(directions @ directions.T, -1) @ signs
    return int((votes * signs <= 0)[1:].sum())


def _unit(rows: np.ndarray) -> np.ndarray:
    """Scales the rows to unit length, and negligible ones to zero."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows * (lengths > NEGLIGIBLE) / lengths.clip(NEGLIGIBLE)
