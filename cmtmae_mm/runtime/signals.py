"""Turns Ctrl-C, SIGTERM and a hang-up into a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopRequest:
    """Remembers the last stop signal that came while it was listening."""

    signal_number = 0  # until one comes

    @contextmanager
    def listening(self) -> Iterator[None]:
        with keeping_handlers():
            for number in _signals_to_handle():
                signal.signal(number, self._handle)
            yield

    def _handle(self, number: int, frame: object) -> None:
        if self.signal_number == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal_number = number


@contextmanager
def keeping_handlers() -> Iterator[None]:
    """Gives the caller's program its signal handlers back afterwards."""
    earlier = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGQUIT)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def _signals_to_handle() -> tuple[signal.Signals, ...]:
    if threading.current_thread() is not threading.main_thread():
        return ()  # Python lets no other thread set a handler
    if under_nohup():
        return signal.SIGINT, signal.SIGTERM
    return STOP_SIGNALS


def under_nohup() -> bool:
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def ignore_in_worker(worker: int) -> None:
    """Keeps a loader worker alive through a signal to the whole job, until the step is saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
