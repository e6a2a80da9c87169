"""The order of images, as a function of the seed and the step alone."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch


class Draw(NamedTuple):
    """One showing of an image. Its `repr` seeds a substitute, so its names are part of a run."""

    image: int
    visit: int  # tells this showing from the image's others, and seeds the crop


@dataclass
class StepSampler:
    """One rank's micro-batches, in one unbroken stream from step `start` to the last.

    An epoch is the whole steps that fit into the images. Fewer images than one step are repeated.
    Any split of the same step size into ranks and micro-batches sees the same images.
    """

    images: int
    batch_size: int  # of a micro-batch
    epochs: float
    seed: int
    accumulation: int = 1
    rank: int = 0
    world_size: int = 1
    start: int = 0

    @property
    def step_size(self) -> int:
        """The number of images in one optimiser step, over all ranks."""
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
        all_slots = np.arange(self.step_size).reshape(self.accumulation, self.world_size, -1)
        return all_slots[:, self.rank].flatten()

    def __len__(self) -> int:
        return (self.steps - self.start) * self.accumulation

    def __iter__(self) -> Iterator[list[Draw]]:
        return self.between(self.start, self.steps)

    def between(self, start: int, stop: int) -> Iterator[list[Draw]]:
        """Yields the micro-batches of the steps from `start` up to `stop`."""
        for step in range(start, stop):
            epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
            if step_in_epoch == 0 or step == start:
                order = self._order(epoch)
            yield from self._micro_batches(order, epoch, step_in_epoch)

    def _order(self, epoch: int) -> np.ndarray:
        """Returns the epoch's images: one shuffled pass, or as many as fill a step."""
        generator = np.random.default_rng([self.seed, epoch])
        passes = math.ceil(self.step_size / self.images)
        return np.concatenate([generator.permutation(self.images) for _ in range(passes)])

    def _micro_batches(
        self, order: np.ndarray, epoch: int, step_in_epoch: int
    ) -> Iterator[list[Draw]]:
        passes_per_epoch = len(order) // self.images
        earlier_passes = epoch * passes_per_epoch
        micro_batches_per_step = self.world_size * self.accumulation
        for micro_batch in range(self.rank, micro_batches_per_step, self.world_size):
            first = step_in_epoch * self.step_size + micro_batch * self.batch_size
            yield [
                Draw(int(order[position]), visit=earlier_passes + position // self.images)
                for position in range(first, first + self.batch_size)
            ]


@dataclass
class StockOrder(StepSampler):
    """Micro-batches in the order of an mmengine sampler, which gives each rank its own images."""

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

    def _micro_batches(
        self, order: np.ndarray, epoch: int, step_in_epoch: int
    ) -> Iterator[list[Draw]]:
        full_count = self.batch_size * self.accumulation
        first = step_in_epoch * full_count
        # A short last step is divided evenly, and filled up if a micro-batch would be empty.
        count = max(self.accumulation, min(full_count, len(order) - first))
        for positions in np.array_split(first + np.arange(count), self.accumulation):
            images = order[positions % len(order)]
            visits = (epoch * len(order) + positions) * self.world_size + self.rank
            yield list(map(Draw, images.tolist(), visits.tolist()))


def derive_seed(*parts: int) -> int:
    """Returns a seed that depends on all of these numbers, and on their order."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def seed_transforms(*parts: int) -> None:
    """Seeds the three generators that stock transforms and samplers draw from."""
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
