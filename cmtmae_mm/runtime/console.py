"""What commands show in the terminal: warnings, progress and log lines. A log file gets it all."""

import logging
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any

from mmengine.logging import MMLogger
from tqdm import tqdm

from cmtmae_mm.compat.noise import is_actionable


def warn(message: str) -> None:
    """Each message appears once in a run, however often its cause is met."""
    _warn_once(MMLogger.get_current_instance(), message)


@cache
def _warn_once(logger: MMLogger, message: str) -> None:
    logger.warning(message)


FIRST_PAUSE, LONGEST_PAUSE = 2, 60  # in seconds; it doubles with each line


class Progress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        self._plain, self._shown_at = not sys.stderr.isatty(), time.monotonic()
        self._pause = FIRST_PAUSE
        layout = "{desc} {n:,}/{total:,}, {remaining} left{postfix}" if self._plain else None
        super().__init__(*args, leave=False, dynamic_ncols=True, bar_format=layout, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if not self._plain:
            return super().display(msg, pos)
        if msg is None and time.monotonic() - self._shown_at >= self._pause:
            self._shown_at, self._pause = time.monotonic(), min(2 * self._pause, LONGEST_PAUSE)
            print(self, file=sys.stderr, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        if not self._plain:
            super().clear(nolock)


class Console(logging.Handler):
    """Prints plain lines above the progress bar. Until `started`, only warnings."""

    def __init__(self, is_main: bool, log_level: int | str = logging.INFO) -> None:
        super().__init__(log_level)
        self._once_started = max(self.level, logging.INFO if is_main else logging.ERROR)
        self.setLevel(max(self._once_started, logging.WARNING))
        self.addFilter(is_actionable)

    def replace_stream_of(self, logger: logging.Logger) -> None:
        files = [each for each in logger.handlers if isinstance(each, logging.FileHandler)]
        # A file's name need not be valid text.
        for stream in filter(None, (file.stream for file in files)):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        logger.handlers = [self, *files]

    def started(self) -> None:
        self.setLevel(self._once_started)

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "on_bar", False):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            with suppress(OSError):  # a run whose terminal has gone must still reach its save
                tqdm.write(prefix + record.getMessage())
                sys.stdout.flush()
