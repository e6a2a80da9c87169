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

T = TypeVar("T")
PATIENCE = timedelta(hours=2)  # rank 0 may be validating or saving
SECONDS_TO_APPEAR = 10  # a new file on a network mount


@contextmanager
def explaining_ranks() -> Iterator[None]:
    """torch reports a rank that is gone or stuck as a failure of the collective."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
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
    """The first line only says where it was noticed. A C++ stack may follow the last."""
    message = str(error).partition("Exception raised from")[0].strip().removesuffix("Last error:")
    return first_line(RuntimeError(message.strip().splitlines()[-1]))


def check_same(what: str, value: object, cure: str) -> None:
    """On every rank. Ranks that differ would drift apart, or wait for each other for ever."""
    values = all_gather_object(value)
    if (rank := next((r for r, own in enumerate(values) if own != values[0]), None)) is not None:
        raise UserError(
            f"The ranks differ in {what}: rank 0 has {values[0]}, and rank {rank} has "
            f"{values[rank]}.\n{cure}"
        )


class Ranks:
    """Talks on the CPU, so that no GPU is waited for. Every rank must make the same calls."""

    def __init__(self) -> None:
        self.several = dist.is_initialized() and dist.get_world_size() > 1
        self._group: Any = (
            dist.new_group(backend="gloo", timeout=PATIENCE) if self.several else None
        )

    def gather(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values

    def wait(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)

    def check_shared(self, folder: Path) -> None:
        """Only rank 0 saves, so a rank with a folder of its own would not resume with the rest."""
        if not self.several:
            return
        mark = folder / f".shared-{self.gather(uuid4().hex)[0]}"
        if dist.get_rank() == 0:
            mark.touch()
        self.wait()
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while not (seen := mark in folder.iterdir()) and time.monotonic() < deadline:
            time.sleep(0.2)
        apart = [rank for rank, sees in enumerate(self.gather(seen)) if not sees]
        if dist.get_rank() == 0:
            mark.unlink()
        if apart:
            raise UserError(
                f"Rank {apart[0]} does not see rank 0's work folder, so the run could not resume.\n"
                "Give every node the same --work-dir, on a shared file system."
            )
