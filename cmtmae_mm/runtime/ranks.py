"""What all ranks decide or check together, and what their failures mean."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import torch.distributed as dist
from mmengine.dist import all_gather_object

from cmtmae_mm.errors import UserError, first_line

_Value = TypeVar("_Value")

RANK_TIMEOUT = timedelta(hours=2)  # rank 0 may be validating or saving
SECONDS_TO_APPEAR = 10  # for a new file on a network mount


class Ranks:
    """A group of all ranks that talks on the CPU, so that no GPU is waited for.

    Every rank must make the same calls.
    """

    def __init__(self) -> None:
        self.several = dist.is_initialized() and dist.get_world_size() > 1
        self._group: Any = None
        if self.several:
            self._group = dist.new_group(backend="gloo", timeout=RANK_TIMEOUT)

    def gather(self, value: _Value) -> list[_Value]:
        """Returns every rank's value, in the order of the ranks."""
        if not self.several:
            return [value]
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values

    def wait(self) -> None:
        """Returns once every rank has called it."""
        if self.several:
            dist.barrier(self._group)

    def check_shared(self, folder: Path) -> None:
        """Refuses a work folder that some rank does not share with rank 0, which alone saves."""
        if not self.several:
            return
        is_main = dist.get_rank() == 0
        token = self.gather(uuid4().hex)[0]
        test_file = folder / f".shared-{token}"
        if is_main:
            test_file.touch()
        self.wait()
        sees_file = self.gather(_appears(test_file))
        if is_main:
            test_file.unlink()
        if not all(sees_file):
            rank = sees_file.index(False)
            raise UserError(
                f"Rank {rank} does not see rank 0's work folder, so the run could not resume.\n"
                "Give every node the same --work-dir, on a shared file system."
            )


def _appears(file: Path) -> bool:
    """Whether the file shows in its folder within `SECONDS_TO_APPEAR`."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while file not in file.parent.iterdir():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.2)
    return True


def check_same(what: str, value: object, cure: str) -> None:
    """Refuses a value on which the ranks differ, since they would drift apart or wait for ever.

    Every rank must call it.
    """
    values = all_gather_object(value)
    for rank, value_of_rank in enumerate(values):
        if value_of_rank != values[0]:
            raise UserError(
                f"The ranks differ in {what}: rank 0 has {values[0]}, and rank {rank} has "
                f"{value_of_rank}.\n{cure}"
            )


@contextmanager
def explaining_ranks() -> Iterator[None]:
    """Turns a failed collective, which is how a dead or stuck rank shows, into a `UserError`."""
    try:
        yield
    except RuntimeError as error:
        is_collective = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if not is_collective:
            raise
        if "NCCL error" in str(error):
            raise UserError(
                f"NCCL failed: {_nccl_cause(error)}.\n"
                "NCCL_DEBUG=INFO before the command shows more. Run it again to resume."
            ) from None
        raise UserError(
            f"Another rank stopped or is stuck: {first_line(error)}.\n"
            "Its own output has the cause. Run the command again to resume."
        ) from None


def _nccl_cause(error: RuntimeError) -> str:
    """Returns the last line before any C++ stack. The first only says where it was noticed."""
    message, _, _ = str(error).partition("Exception raised from")
    lines = message.strip().removesuffix("Last error:").strip().splitlines()
    return first_line(RuntimeError(lines[-1]))
