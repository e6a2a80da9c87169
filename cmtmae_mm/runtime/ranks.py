"""Decisions that all ranks take together, on the CPU so that no GPU is waited for."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
PATIENCE = timedelta(hours=2)  # rank 0 may be validating or saving


class Ranks:
    """Every rank must build it, and make the same calls in the same order."""

    def __init__(self) -> None:
        several = dist.is_initialized() and dist.get_world_size() > 1
        self._group: Any = dist.new_group(backend="gloo", timeout=PATIENCE) if several else None

    def largest(self, value: int) -> int:
        if self._group is None:
            return value
        shared = torch.tensor(int(value))
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
        return int(shared)

    def gather(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values

    def wait(self) -> None:
        self.largest(0)
