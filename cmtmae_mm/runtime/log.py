"""Warnings, to the current run's log or else to the terminal."""

from functools import cache

from mmengine.logging import MMLogger


def warn(message: str) -> None:
    """Each message appears once in a run, however often its cause is met."""
    _warn_once(MMLogger.get_current_instance(), message)


@cache
def _warn_once(logger: MMLogger, message: str) -> None:
    logger.warning(message)
