"""Turns Ctrl-C, SIGTERM and a hang-up into a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def under_nohup() -> bool:
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


class StopRequest:
    signal_number = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        allowed = threading.current_thread() is threading.main_thread()
        heard = (number for number in SIGNALS if number != signal.SIGHUP or not under_nohup())
        earlier = {number: signal.signal(number, self._note) for number in heard if allowed}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if self.signal_number == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal_number = number


def ignore_in_worker(worker: int) -> None:
    """A signal to the whole job must leave the loader alive until the step is saved."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
