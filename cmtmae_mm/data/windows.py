"""Which crops a step shows when each is shown several times."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Place(NamedTuple):
    window: int
    round: int  # the first, 0, loads new crops
    position: int  # within the round
    length: int  # of each of this window's rounds


@dataclass(frozen=True)
class Windows:
    """A window is `length` steps of new crops, and `times_seen - 1` more rounds over them.

    A crop keeps its slot in the batch, and each slot is shuffled by itself. So the batches of a
    round are new mixtures, no rank needs another's crops, and any split of a step sees the same.
    """

    steps: int  # of the whole stage
    length: int
    times_seen: int
    step_size: int
    seed: int

    def place(self, step: int) -> Place:
        window, within = divmod(step, self.length * self.times_seen)
        left = self.steps - (step - within)
        length = min(self.length, math.ceil(left / self.times_seen))
        return Place(window, *divmod(within, length), length)

    @property
    def loading_steps(self) -> int:
        return math.ceil(self.steps / self.times_seen)

    def origins(self, step: int) -> np.ndarray:
        """For each slot, the position in the first round at which its crop came."""
        window, turn, position, length = self.place(step)
        if turn == 0:
            return np.full(self.step_size, position)
        generator = np.random.default_rng([self.seed, window, turn])
        return generator.random((length, self.step_size)).argsort(0)[position]
