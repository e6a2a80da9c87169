"""The order of images, as a function of the seed and the step alone."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch


class Draw(NamedTuple):
    image: int
    visit: int  # tells this time that the image is seen from the others; it seeds the crop


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def seed_transforms(*parts: int) -> None:
    """Seeds the three generators that stock transforms and samplers draw from."""
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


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

    @property
    def slots(self) -> np.ndarray:
        """The places in a step's batch that are this rank's."""
        parts = np.arange(self.step_size).reshape(self.accumulation, self.world_size, -1)
        return parts[:, self.rank].flatten()

    def __len__(self) -> int:
        return (self.steps - self.start) * self.accumulation

    def __iter__(self) -> Iterator[list[Draw]]:
        return self.between(self.start, self.steps)

    def between(self, start: int, stop: int) -> Iterator[list[Draw]]:
        for step in range(start, stop):
            epoch, place = divmod(step, self.steps_per_epoch)
            if place == 0 or step == start:
                order = self._order(epoch)
            yield from self._micro_batches(order, epoch, place)

    def _order(self, epoch: int) -> np.ndarray:
        generator = np.random.default_rng([self.seed, epoch])
        repeats = math.ceil(self.step_size / self.images)
        return np.concatenate([generator.permutation(self.images) for _ in range(repeats)])

    def _micro_batches(self, order: np.ndarray, epoch: int, place: int) -> Iterator[list[Draw]]:
        repeats = len(order) // self.images
        for part in range(self.rank, self.world_size * self.accumulation, self.world_size):
            first = place * self.step_size + part * self.batch_size
            yield [
                Draw(int(order[slot]), epoch * repeats + slot // self.images)
                for slot in range(first, first + self.batch_size)
            ]


@dataclass
class StockOrder(StepSampler):
    """In the order of one of mmengine's samplers, which has divided the images among the ranks."""

    sampler: Any = None
    drop_last: bool = False

    @property
    def steps_per_epoch(self) -> int:
        steps = len(self.sampler) / (self.batch_size * self.accumulation)
        return math.floor(steps) if self.drop_last else math.ceil(steps)

    def _order(self, epoch: int) -> np.ndarray:
        seed_transforms(self.seed, epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        return np.fromiter(self.sampler, np.int64, len(self.sampler))

    def _micro_batches(self, order: np.ndarray, epoch: int, place: int) -> Iterator[list[Draw]]:
        """A short last step is divided evenly, and filled up if a micro-batch would be empty."""
        size = self.batch_size * self.accumulation
        count = max(self.accumulation, min(size, len(order) - place * size))
        for slots in np.array_split(place * size + np.arange(count), self.accumulation):
            visits = (epoch * len(order) + slots) * self.world_size + self.rank
            yield list(map(Draw, order[slots % len(order)].tolist(), visits.tolist()))
