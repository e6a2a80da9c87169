"""The order of images, as a function of the seed and the step alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Draw(NamedTuple):
    image: int
    visit: int  # which showing of that image this is; it seeds the crop


@dataclass
class StepSampler:
    """One rank's micro-batches, in one unbroken stream from step `start` to the last.

    An epoch is the whole steps that fit into the images. Fewer images than one step are repeated.
    Any split of the same step size into ranks and micro-batches sees the same images.
    """

    images: int
    batch_size: int
    epochs: float
    seed: int
    accumulation: int = 1
    rank: int = 0
    world_size: int = 1
    start: int = 0

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size * self.accumulation

    @property
    def steps_per_epoch(self) -> int:
        return max(1, self.images // self.step_size)

    @property
    def steps(self) -> int:
        return math.ceil(round(self.epochs * self.steps_per_epoch, 6))

    def __len__(self) -> int:
        return (self.steps - self.start) * self.accumulation

    def __iter__(self) -> Iterator[list[Draw]]:
        repeats = math.ceil(self.step_size / self.images)
        for step in range(self.start, self.steps):
            epoch, place = divmod(step, self.steps_per_epoch)
            if place == 0 or step == self.start:
                random = np.random.default_rng([self.seed, epoch])
                order = np.concatenate([random.permutation(self.images) for _ in range(repeats)])
            for part in range(self.rank, self.world_size * self.accumulation, self.world_size):
                first = place * self.step_size + part * self.batch_size
                yield [
                    Draw(int(order[slot]), epoch * repeats + slot // self.images)
                    for slot in range(first, first + self.batch_size)
                ]
