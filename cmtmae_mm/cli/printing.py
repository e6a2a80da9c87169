"""What the commands share."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Libraries log to standard output, and so do the processes of several devices."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def print_result(
    compute: Callable[[], dict], as_json: bool, describe: Callable[[dict], str] | None = None
) -> None:
    """Without `describe`, what `compute` prints is the plain result."""
    with output_to_stderr() if as_json or describe else nullcontext():
        result = compute()
    if as_json:
        print(json.dumps(result))
    elif describe:
        print(describe(result))
