"""What commands and pre-training runs show in the terminal. A log file gets everything."""

import logging
import sys
from contextlib import suppress

from tqdm import tqdm

from cmtmae_mm.compat.noise import is_actionable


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
