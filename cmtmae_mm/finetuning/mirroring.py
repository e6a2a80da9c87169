"""Finds classes that mirroring would mix, such as `left` and `right`.

Any description of a picture is the sum of an even part, which mirroring keeps, and an odd part,
whose sign it turns. A model that trains on mirrored photos can use only the even part. So two
classes need their sides if the odd part tells them apart, and the even part does clearly worse.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from random import Random
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS

from cmtmae_mm.data.decode import read_pixels, read_stored, read_whole
from cmtmae_mm.finetuning.labelled import Labelled
from cmtmae_mm.labels.samples import IGNORED, Sample
from cmtmae_mm.labels.split import classes_in
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.tasks.recipe import Choices
from cmtmae_mm.tasks.tiles import Window
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import read_start

ALL_VIEWS, CLASS_VIEWS = 400, (30, 100)  # about so many in all, within these limits for a class
PHOTO_VIEWS = 4  # of one class in one photo
MOST_MASKS = 100
# The label of a photo without any. NO_CLASS - n is that of places opposite to objects of class n.
NO_CLASS = -1


class View(NamedTuple):
    labels: set[int]
    pixels: np.ndarray  # (height, width, bands)
    # Its centre's offset from the photo's, then its width and height, in shares of the photo.
    place: tuple[float, float, float, float] = (0, 0, 1, 1)

    def mirrored(self) -> "View":
        x, y, width, height = self.place
        return View(self.labels, self.pixels[:, ::-1], (-x, y, width, height))


def views_of(samples: list[Sample], classes: int, spec: EncoderSpec) -> Iterator[View]:
    """Views from a seeded choice of the photos, which has enough of each class.

    Whole photos get the input size of `spec`, and objects keep their own.
    """
    wanted, counts = np.clip(ALL_VIEWS // classes, *CLASS_VIEWS), Counter[int]()
    samples = Random(0).sample(samples, len(samples))
    for sample in samples[:MOST_MASKS] if "seg_map_path" in samples[0] else samples:
        path = Path(sample["img_path"])
        if "gt_label" in sample:
            labels = classes_in(sample) or {NO_CLASS}
            if any(counts[label] < wanted for label in labels):
                counts.update(labels)
                yield View(labels, read_whole(path, spec.image_size, spec.reading).numpy())
            continue
        is_mask = "seg_map_path" in sample
        regions = _regions(sample) if is_mask else _boxes(sample)
        labels = {label for label in regions if counts[label] < wanted}
        if not labels:
            continue
        photo = read_pixels(path, spec.reading)
        objects = [found for label, found in regions.items() if label > 0 or not is_mask]
        for label in sorted(labels):
            labelled = [*regions[label], *chain(*objects)]
            for window in regions[label][:PHOTO_VIEWS]:
                counts[label] += 1
                yield from _object_views(photo, window, label, labelled)


def _boxes(sample: Sample) -> dict[int, list[Window]]:
    by_label: dict[int, list[Window]] = {}
    for instance in sample["instances"]:
        window = Window(*(max(0, round(value)) for value in instance["bbox"]))
        if not instance["ignore_flag"]:
            by_label.setdefault(instance["bbox_label"], []).append(window)
    return by_label


def _regions(sample: Sample) -> dict[int, list[Window]]:
    """The boxes around each class's connected regions in the mask, the largest first."""
    mask, by_label = np.asarray(read_stored(Path(sample["seg_map_path"]))), {}
    for label in np.flatnonzero(np.bincount(mask.ravel())[:IGNORED]).tolist():
        regions = cv2.connectedComponentsWithStats((mask == label).view(np.uint8))[2][1:].tolist()
        regions.sort(key=lambda region: -region[cv2.CC_STAT_AREA])
        by_label[label] = [
            Window(x, y, x + width, y + height) for x, y, width, height, _ in regions
        ]
    return by_label


def _object_views(
    photo: np.ndarray, window: Window, label: int, labelled: list[Window]
) -> Iterator[View]:
    """An object, and the place opposite to it unless something there is `labelled`.

    Where only the left one of two like things has a label, the right one is such a place.
    """
    width = photo.shape[1]
    opposite = Window(width - window.right, window.top, width - window.left, window.bottom)
    if not (window.of(photo).size and opposite.of(photo).size):
        return
    yield _view(photo, window, label)
    x, y = (opposite.left + opposite.right) / 2, (opposite.top + opposite.bottom) / 2
    if not any(left <= x <= right and top <= y <= bottom for left, top, right, bottom in labelled):
        yield _view(photo, opposite, NO_CLASS - label)


def _view(photo: np.ndarray, window: Window, label: int) -> View:
    height, width = photo.shape[:2]
    left, top, right, bottom = np.divide(window, (width, height, width, height)).tolist()
    place = (left + right - 1) / 2, (top + bottom - 1) / 2, right - left, bottom - top
    return View({label}, window.of(photo), place)


SIDE = 64
ANGLES = np.linspace(0, 2 * math.pi, 16, endpoint=False, dtype=np.float32)
SHARPNESS = 8  # an edge counts for an angle by this power of the cosine between them


def plain_descriptions(view: View) -> list[np.ndarray]:
    """Its colours and their layout, three accounts of its edges' directions, and its place."""
    bands = np.moveaxis(view.pixels, 2, 0)
    resized = [cv2.resize(band, (SIDE, SIDE), interpolation=cv2.INTER_AREA) for band in bands]
    pixels = np.dstack(resized).astype(np.float32)
    colours = pixels.mean((0, 1))
    edges = _edges(pixels.mean(2))
    lines = np.add(*np.split(edges, 2, axis=2))  # whichever side is the brighter one
    return [
        np.append(colours, pixels.std((0, 1))),
        (_cells(pixels, 8) - colours).ravel(),
        np.sqrt(_cells(edges, 1)).ravel(),
        np.sqrt(_cells(lines, 4)).ravel(),
        _bends(lines),
        np.array(view.place),
    ]


def _edges(grey: np.ndarray) -> np.ndarray:
    """How steeply each pixel's brightness rises towards each of ANGLES."""
    down, across = np.gradient(grey)
    strength = np.hypot(across, down)[..., None]
    slopes = across[..., None] * np.cos(ANGLES) + down[..., None] * np.sin(ANGLES)
    return strength * (slopes.clip(0) / strength.clip(1e-3)) ** SHARPNESS


def _bends(lines: np.ndarray) -> np.ndarray:
    """How often each direction lies above or beside each other one, anywhere in the picture."""
    cells = _cells(lines, 16)
    cells = cells - cells.mean(2, keepdims=True)
    counts = [
        np.tensordot(first, second, ((0, 1), (0, 1)))
        for gap in (1, 2)
        for first, second in ((cells[:-gap], cells[gap:]), (cells[:, :-gap], cells[:, gap:]))
    ]
    return np.ravel(counts) / max(1.0, float(np.linalg.norm(counts)))


def _cells(planes: np.ndarray, count: int) -> np.ndarray:
    """The means of square planes in a grid of `count` by `count` cells."""
    side = len(planes) // count
    return planes.reshape(count, side, count, side, -1).mean((1, 3))


class StartFeatures:
    """Describes whole photos by the start's features, which see what edges alone cannot."""

    def __init__(self, source: str, choices: Choices) -> None:
        self.spec, self.device = choices.spec, best_device()
        if self.spec.is_timm:
            start = {"type": "Pretrained", "checkpoint": source}
            self.backbone = MODELS.build(choices.backbone("maps") | {"init_cfg": start})
            self.backbone.init_weights()
        else:  # whose `init_weights` would print
            self.backbone = MODELS.build(choices.backbone("featmap"))
            self.backbone.load_pretrained(read_start(source), source)
        self.backbone.to(self.device).eval()

    @torch.no_grad()
    def __call__(self, views: list[View]) -> list[list[np.ndarray]]:
        """For each view, the mean of the last map, and those of its left and right halves."""
        pixels = (np.stack([view.pixels for view in views]) / 255 - self.spec.mean) / self.spec.std
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2).float().to(self.device)
        halves = F.adaptive_avg_pool2d(self.backbone(images)[-1], (1, 2)).cpu().numpy()
        return [[pair.mean((1, 2)), pair.ravel()] for pair in halves]


FALSE_ALARMS = 0.01  # at most, among the sets whose photos favour no side
CLEARLY_WORSE = 1.5  # times as many errors, and two more
ROUNDING = 1e-3
SIDES = {"left": "right", "Left": "Right", "LEFT": "RIGHT"}


class Parts(NamedTuple):
    """Each kind of description of one view."""

    even: list[np.ndarray]
    odd: list[np.ndarray]


Group = dict[int, Parts]  # the views that have one label, by their numbers


def mixed_by_mirroring(labels: Labelled, start: str, choices: Choices) -> str | None:
    """Names two classes that mirroring would mix, if there are any."""
    classes = labels.classes
    for name in classes:  # names tell even where the photos are too few to
        opposite = re.sub("|".join(SIDES), lambda side: SIDES[side[0]], name)
        if opposite != name and opposite in classes:
            return f"{name} and {opposite}"
    features = StartFeatures(start, choices) if "gt_label" in labels.train[0] else None
    groups: dict[int, Group] = defaultdict(dict)
    for number, view in enumerate(views_of(labels.train, len(classes), choices.spec)):
        parts = _parts(view, features)
        for label in view.labels:
            groups[label][number] = parts
    for first, second in _opposite_pairs(groups):
        names = [classes[label] for label in (first, second) if label > NO_CLASS]
        risk = FALSE_ALARMS / math.comb(len(groups), 2)
        if names and _differ_by_side(groups[first], groups[second], risk):
            return " and ".join(names) if len(names) == 2 else f"{names[0]} and what is unlabelled"
    return None


def _parts(view: View, features: StartFeatures | None) -> Parts:
    views = [view, view.mirrored()]
    plain, mirrored = map(plain_descriptions, views)
    if features:
        of_plain, of_mirrored = features(views)
        plain, mirrored = plain + of_plain, mirrored + of_mirrored
    pairs = list(zip(plain, mirrored, strict=True))
    return Parts(even=[a + b for a, b in pairs], odd=[a - b for a, b in pairs])


def _by_kind(descriptions: list[list[np.ndarray]]) -> list[np.ndarray]:
    """A matrix for each kind of description, from a list of all kinds for each row."""
    return [np.stack(rows) for rows in zip(*descriptions, strict=True)]


def _opposite_pairs(groups: dict[int, Group]) -> list[tuple[int, int]]:
    """Each label with those whose mean odd part is nearest to the opposite of its own."""
    labels, means = sorted(groups), []
    for label in labels:
        odd = _by_kind([parts.odd for parts in groups[label].values()])
        means.append([rows.mean(0) for rows in odd])
    pairs = set()
    for directions in map(_unit, _by_kind(means)):
        for row, column in enumerate((directions @ directions.T).argmin(1)):
            if row != column:
                pairs.add((labels[min(row, column)], labels[max(row, column)]))
    return sorted(pairs, reverse=True)  # those of two classes come first


def _differ_by_side(first: Group, second: Group, risk: float) -> bool:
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
    """How many signs are guessed wrongly by a vote of the rows before, which count by likeness.

    If the rows are as likely as their opposites, each guess is an independent toss of a coin.
    """
    directions = _unit(rows)
    votes = np.tril(directions @ directions.T, -1) @ signs
    return int((votes * signs <= 0)[1:].sum())


def _unit(rows: np.ndarray) -> np.ndarray:
    """Rows that are zero but for rounding become zero."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows * (lengths > ROUNDING) / lengths.clip(ROUNDING)
