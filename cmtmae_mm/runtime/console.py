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

# Away from a terminal, progress is shown as lines. The seconds between them double each time.
PROGRESS_LINE = "{desc} {n:,}/{total:,}, {remaining} left{postfix}"
FIRST_PAUSE = 2
LONGEST_PAUSE = 60


def warn(message: str) -> None:
    """Logs a warning once in a run, however often its cause is met."""
    _warn_once(MMLogger.get_current_instance(), message)


@cache
def _warn_once(logger: MMLogger, message: str) -> None:
    logger.warning(message)


class Progress(tqdm):
    """A progress bar in a terminal, and occasional plain lines in a file or a pipe."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._in_terminal = sys.stderr.isatty()
        self._last_line_at = time.monotonic()
        self._pause = FIRST_PAUSE
        layout = None if self._in_terminal else PROGRESS_LINE
        super().__init__(*args, leave=False, dynamic_ncols=True, bar_format=layout, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self._in_terminal:
            return super().display(msg, pos)
        now = time.monotonic()
        if msg is None and now - self._last_line_at >= self._pause:
            self._last_line_at = now
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
            print(self, file=sys.stderr, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        if self._in_terminal:
            super().clear(nolock)


class Console(logging.Handler):
    """Prints plain lines above the progress bar.

    It prints only warnings until `started` is called, and only errors on any rank but the main one.
    """

    def __init__(self, is_main: bool, log_level: int | str = logging.INFO) -> None:
        super().__init__(log_level)
        self._level_once_started = max(self.level, logging.INFO if is_main else logging.ERROR)
        self.setLevel(max(self._level_once_started, logging.WARNING))
        self.addFilter(is_actionable)

    def replace_stream_of(self, logger: logging.Logger) -> None:
        """Takes over the logger's printing, and leaves it its log files."""
        log_files = [
            handler for handler in logger.handlers if isinstance(handler, logging.FileHandler)
        ]
        for log_file in log_files:
            if log_file.stream:  # it may log a path that is not valid text
                log_file.stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        logger.handlers = [self, *log_files]

    def started(self) -> None:
        self.setLevel(self._level_once_started)

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "on_bar", False):  # the progress bar shows it already
            return
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a run whose terminal has gone must still reach its save
            tqdm.write(prefix + record.getMessage())
            sys.stdout.flush()
