"""Settings that may change in the course of a stage."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from cmtmae_mm.errors import UserError, check_share

# A number, or points joined by straight lines: [(share of the stage, value), ...].
Scheduled = float | Sequence[Sequence[float]]


class Schedule:
    """A value from 0 to 1. It is level before its first point and after its last."""

    def __init__(self, name: str, given: Scheduled | None) -> None:
        points: Any = [(0, given)] if isinstance(given, Real) else given
        if not _is_list_of_points(points):
            raise UserError(
                f"{name} is {given!r}. Give a number, or points such as [(0, 0.0), (0.5, 0.3)], "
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
        """The value after this share of the stage."""
        return float(np.interp(progress, self.shares, self.values))

    @property
    def varies(self) -> bool:
        return min(self.values) < max(self.values)


def _is_list_of_points(points: Any) -> bool:
    def is_point(point: Any) -> bool:
        is_pair = isinstance(point, list | tuple) and len(point) == 2
        return is_pair and all(isinstance(number, Real) for number in point)

    return isinstance(points, list | tuple) and len(points) > 0 and all(map(is_point, points))


class _Alpha:
    """Reads as its value at this step, and takes a number or a schedule, from a hook too."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: "Alphas", owner: type) -> Any:
        return self if model is None else model.schedule_of(self.name).at(model.progress)

    def __set__(self, model: "Alphas", given: Scheduled | None) -> None:
        follows_alpha = given is None and self.name != "alpha"
        schedule = None if follows_alpha else Schedule(f"model.{self.name}", given)
        vars(model)[f"_{self.name}"] = schedule


class Alphas:
    """The momentum encoder's shares. Those of the mask and of the targets are 0 in stage 1."""

    stage: int
    progress = 0.0  # the share of the stage that is done
    alpha, mask_alpha, target_alpha = _Alpha(), _Alpha(), _Alpha()

    def schedule_of(self, name: str) -> Schedule:
        if self.stage == 1 and name != "alpha":
            return Schedule(name, 0.0)
        return vars(self)[f"_{name}"] or vars(self)["_alpha"]

    def planned(self, name: str) -> list[float]:
        """The values at that alpha's points, and one between them."""
        values = self.schedule_of(name).values
        return [*values, (min(values) + max(values)) / 2]
