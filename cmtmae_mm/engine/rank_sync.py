"""What the ranks of a pre-training run must decide alike: a stop, damaged images and the time."""

import time
from typing import NamedTuple

from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.ranks import Ranks

SECONDS_APART = 5  # well within the 30 that Slurm and older torchruns allow after a signal


class _News(NamedTuple):
    signal_number: int
    damaged: dict[int, str]
    seconds: float


class RankSync:
    """Holds `signal_number`, `damaged` and `seconds`, which are equal on all ranks.

    The ranks exchange them every few seconds and at least every `max_steps`, not at every step.
    """

    def __init__(self, ranks: Ranks, max_steps: int) -> None:
        self.ranks = ranks
        self.max_steps = max_steps if ranks.several else 1
        self.signal_number = 0
        self.damaged: dict[int, str] = {}
        self.seconds = 0.0  # on rank 0's clock, since the first step ended
        self._started: float | None = None
        self._unshared_damaged: dict[int, str] = {}
        self._steps_since_exchange = 0
        self._steps_apart = 1

    def exchange(self, signal_number: int, damaged: dict[int, str], last: bool) -> None:
        """Every rank calls it after every step, with what it has met there."""
        self._unshared_damaged |= damaged
        self._steps_since_exchange += 1
        if self._steps_since_exchange < self._steps_apart and not last:
            return

        is_first = self._started is None
        if self._started is None:
            self._started = time.monotonic()
        seconds = time.monotonic() - self._started
        all_news = self.ranks.gather(_News(signal_number, self._unshared_damaged, seconds))

        for news in all_news:
            self._note_damaged(news.damaged)
        self.signal_number = max(news.signal_number for news in all_news)
        if not is_first:  # which has no time to go by
            self._pace(elapsed=all_news[0].seconds - self.seconds)
        self.seconds = all_news[0].seconds
        self._unshared_damaged = {}
        self._steps_since_exchange = 0

    def _note_damaged(self, reasons: dict[int, str]) -> None:
        for image in sorted(reasons.keys() - self.damaged.keys()):
            warn(f"Skipped: {reasons[image]}")
            self.damaged[image] = reasons[image]

    def _pace(self, elapsed: float) -> None:
        steps_that_fit = SECONDS_APART * self._steps_since_exchange / max(elapsed, 1e-6)
        self._steps_apart = max(1, min(self.max_steps, int(steps_that_fit)))
