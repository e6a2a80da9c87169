"""Finds classes that mirroring would mix, such as `left` and `right`.

Any description of a picture is the sum of an even part, which mirroring keeps, and an odd part,
whose sign it turns. A model that trains on mirrored photos can use only the even part. So two
classes need their sides if the odd part tells them apart, and the even part does clearly worse.
"""

import math
import re
from collections import defaultdict
from random import Random
from typing import NamedTuple

import numpy as np

from cmtmae_mm.auto.finetuning.labelled import Labelled
from cmtmae_mm.auto.finetuning.mirroring.descriptions import StartFeatures, plain_descriptions
from cmtmae_mm.auto.finetuning.mirroring.views import NO_CLASS, View, views_of
from cmtmae_mm.downstream.tasks.recipe import Choices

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
