"""The exceptions that the command line reports without a traceback, and how they are worded."""

import textwrap
from collections.abc import Collection

LONGEST_QUOTE = 240  # characters of a library's message


class UserError(ValueError):
    """Bad input or settings. The message names the cause and the fix."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after its state was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped after saving. Run the same command again to resume.")
        self.exit_code = 128 + signal_number


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UserError(f"{name} is {value!r}; choose one of {', '.join(map(str, choices))}.")


def check_keys(name: str, config: Collection[str], known: Collection[str]) -> None:
    unknown = set(config) - set(known)
    if unknown:
        raise UserError(f"{name} has no setting {some(unknown)}; it takes {', '.join(known)}.")


def check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise UserError(f"{name} is {value}; it must lie between 0 and 1.")


def first_line(error: BaseException) -> str:
    """Returns a library's message, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    line = lines[0] if lines else type(error).__name__
    return textwrap.shorten(line, LONGEST_QUOTE, placeholder=" [...]").rstrip(".")


def some(names: Collection[str], limit: int = 3) -> str:
    """Lists the first few names on one line, and says how many more there are."""
    listed = ", ".join(sorted(names)[:limit])
    listed = listed.replace("\n", "\\n").replace("\r", "\\r")
    if len(names) <= limit:
        return listed
    return f"{listed} and {len(names) - limit} more"
