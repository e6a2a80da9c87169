"""Loader workers: how many this machine can feed, and what their failures mean."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.devices import cores

SHARED_MEMORY = Path("/dev/shm")
MOST_WORKERS, USUAL_BATCH_BYTES = 12, 64 * 2**20
PATIENCE = 600  # seconds for one batch


def loader_workers(processes: int | None = None) -> int:
    """Decoders for each of a node's training processes. On a CPU they would starve the model."""
    if not torch.cuda.is_available():
        return 0
    processes = processes or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # torchrun's processes share all of the job's cores on the node; srun's tasks have their own.
    allowed = os.environ.get("SLURM_CPUS_ON_NODE" if processes > 1 else "SLURM_CPUS_PER_TASK")
    available = min(cores(), int(allowed or cores()))
    return min(MOST_WORKERS, max(1, available // processes - 1))


def workers_that_fit(workers: int, batch_bytes: int = USUAL_BATCH_BYTES, prefetch: int = 2) -> int:
    """Workers pass batches through shared memory, and hang or die when it is full."""
    if not workers or not SHARED_MEMORY.is_dir():
        return workers
    free = shutil.disk_usage(SHARED_MEMORY).free
    batches = free // local_processes() // max(1, batch_bytes) - 2  # two are in use
    if (fitting := max(0, batches // prefetch)) < workers:
        wanted = (workers * prefetch + 2) * batch_bytes * local_processes()
        warn(
            f"{SHARED_MEMORY} has {free / 2**20:,.0f} MiB free, so {fitting} of {workers} loader "
            f"workers run. Give a container --shm-size={wanted // 2**30 + 1}g."
        )
    return min(workers, fitting)


@contextmanager
def explaining_workers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search("DataLoader (worker|timed out)|shared memory", str(error)):
            raise
        raise UserError(
            f"A loader worker died or stalled: {first_line(error)}.\nCheck the memory, "
            f"{SHARED_MEMORY} and the images' disk, or lower train_dataloader.num_workers."
        ) from None


def local_processes() -> int:
    """The training processes that share this node's memory: torchrun's, or else srun's."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]  # 8(x2),4
    return by_node[int(os.environ.get("SLURM_NODEID", 0))] if by_node else 1
