"""The exceptions that the command line reports without a traceback."""

import textwrap
from collections.abc import Collection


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
    if unknown := set(config) - set(known):
        raise UserError(f"{name} has no setting {some(unknown)}; it takes {', '.join(known)}.")


def check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise UserError(f"{name} is {value}; it must lie between 0 and 1.")


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote in a message."""
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return textwrap.shorten(line, 240, placeholder=" [...]").rstrip(".")


def some(names: Collection[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(sorted(names)[:limit]).replace("\n", "\\n").replace("\r", "\\r")
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
