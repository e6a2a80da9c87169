"""Settings that may change in the course of a stage."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from cmtmae_mm.errors import UserError, check_share

# A number, or points joined by straight lines: [(share of the stage, value), ...].
Scheduled = float | Sequence[Sequence[float]]


class Schedule:
    """A value from 0 to 1. It is level before its first point and after its last."""

    def __init__(self, name: str, setting: Scheduled | None) -> None:
        points: Any = [(0, setting)] if isinstance(setting, Real) else setting
        is_list = isinstance(points, list | tuple) and len(points) > 0
        if not is_list or not all(map(_is_point, points)):
            raise UserError(
                f"{name} is {setting!r}. Give a number, or points such as [(0, 0.0), (0.5, 0.3)], "
                "each a share of the stage and a value."
            )
        self.shares = [float(share) for share, _ in points]
        self.values = [float(value) for _, value in points]
        for share, value in zip(self.shares, self.values, strict=True):
            check_share(name, value)
            check_share(f"A share of the stage in {name}", share)
        if any(later <= earlier for earlier, later in pairwise(self.shares)):
            raise UserError(f"The shares of the stage in {name} must rise, and are {self.shares}.")

    def at(self, progress: float) -> float:
        """Returns the value after this share of the stage."""
        return float(np.interp(progress, self.shares, self.values))

    @property
    def varies(self) -> bool:
        return min(self.values) < max(self.values)

    def sample_values(self) -> list[float]:
        """Returns the values at the points, and one that lies between them."""
        midway = (min(self.values) + max(self.values)) / 2
        return [*self.values, midway]


def _is_point(point: Any) -> bool:
    is_pair = isinstance(point, list | tuple) and len(point) == 2
    return is_pair and all(isinstance(number, Real) for number in point)


class HasSchedules:
    """The base of a part with `ScheduledValue` attributes."""

    progress = 0.0  # the share of the stage that is done

    @cached_property
    def schedules(self) -> dict[str, Schedule]:
        """The schedules that were set, by the attributes' names."""
        return {}

    def schedule_of(self, name: str) -> Schedule:
        """Returns the schedule that this attribute follows."""
        return self.schedules[name]

    def set_schedule(self, name: str, schedule: Schedule) -> None:
        """A part overrides this to refuse values that it cannot take."""
        self.schedules[name] = schedule


class ScheduledValue:
    """An attribute that reads as its value at this step, and is set to a number or a schedule.

    Args:
        config_key: Its name in messages.
        optional: None unsets it, and the part's `schedule_of` then supplies a schedule.
    """

    def __init__(self, config_key: str, optional: bool = False) -> None:
        self.config_key = config_key
        self.optional = optional

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, part: HasSchedules | None, owner: type) -> Any:
        if part is None:  # read from the class
            return self
        return part.schedule_of(self.name).at(part.progress)

    def __set__(self, part: HasSchedules, setting: Scheduled | None) -> None:
        if setting is None and self.optional:
            part.schedules.pop(self.name, None)
        else:
            part.set_schedule(self.name, Schedule(self.config_key, setting))
