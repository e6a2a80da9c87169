"""What one rank learns and all must act on: a stop signal, damaged images and the time."""

import time

from cmtmae_mm.runtime.log import warn
from cmtmae_mm.runtime.ranks import Ranks

SECONDS_APART = 5  # well within the 30 that Slurm and older torchruns allow after a signal


class RankSync:
    """Its attributes are equal on all ranks.

    They exchange them every few seconds, and at least every `max_steps`, instead of at every step.
    """

    def __init__(self, ranks: Ranks, max_steps: int) -> None:
        self.ranks, self.max_steps = ranks, max_steps if ranks.several else 1
        self.signal_number = 0
        self.damaged: dict[int, str] = {}
        self.seconds = 0.0  # on rank 0's clock, since the first step ended
        self._started: float | None = None
        self._unshared: dict[int, str] = {}
        self._steps, self._due = 0, 1

    def exchange(self, signal_number: int, damaged: dict[int, str], last: bool) -> None:
        """Every rank calls it after every step."""
        self._unshared |= damaged
        self._steps += 1
        if self._steps < self._due and not last:
            return
        first, self._started = self._started is None, self._started or time.monotonic()
        own = signal_number, self._unshared, time.monotonic() - self._started
        signals, found, clocks = zip(*self.ranks.gather(own), strict=True)
        for reasons in found:
            for image in sorted(reasons.keys() - self.damaged.keys()):
                warn(f"Skipped: {reasons[image]}")
                self.damaged[image] = reasons[image]
        fitting = SECONDS_APART * self._steps / max(clocks[0] - self.seconds, 1e-6)
        self._due = 1 if first else max(1, min(self.max_steps, int(fitting)))
        self.signal_number, self.seconds = max(signals), clocks[0]
        self._unshared, self._steps = {}, 0
