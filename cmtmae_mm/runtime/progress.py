"""Progress: a bar in a terminal, and a line now and then in a file."""

import sys
import time
from typing import Any

from tqdm import tqdm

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
