"""How many loader workers this machine can feed, and what their failures mean."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.devices import GIB, cores

SHARED_MEMORY = Path("/dev/shm")
MOST_WORKERS = 12
USUAL_BATCH_BYTES = 64 * 2**20
BATCHES_IN_USE = 2  # by the training process, beside those that workers have prefetched
BATCH_TIMEOUT = 600  # seconds for one batch


def loader_workers(processes: int | None = None) -> int:
    """Returns the number of workers for each of a node's training processes."""
    if not torch.cuda.is_available():
        return 0  # they would starve the model
    processes = processes or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # torchrun's processes share all of the job's cores on the node; srun's tasks have their own.
    slurm_cores = os.environ.get("SLURM_CPUS_ON_NODE" if processes > 1 else "SLURM_CPUS_PER_TASK")
    usable_cores = min(cores(), int(slurm_cores)) if slurm_cores else cores()
    spare_cores = usable_cores // processes - 1
    return min(MOST_WORKERS, max(1, spare_cores))


def workers_that_fit(workers: int, batch_bytes: int = USUAL_BATCH_BYTES, prefetch: int = 2) -> int:
    """Returns how many of the workers have room for their batches in shared memory.

    Any more would hang or die once it is full.
    """
    if not workers or not SHARED_MEMORY.is_dir():
        return workers
    free_bytes = shutil.disk_usage(SHARED_MEMORY).free
    processes = local_processes()
    batches_that_fit = free_bytes // processes // max(1, batch_bytes)
    fitting = max(0, (batches_that_fit - BATCHES_IN_USE) // prefetch)
    if fitting >= workers:
        return workers
    needed_bytes = (workers * prefetch + BATCHES_IN_USE) * batch_bytes * processes
    warn(
        f"{SHARED_MEMORY} has {free_bytes / 2**20:,.0f} MiB free, so {fitting} of {workers} loader "
        f"workers run. Give a container --shm-size={needed_bytes // GIB + 1}g."
    )
    return fitting


def local_processes() -> int:
    """Returns the number of training processes on this node: torchrun's, or else srun's."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # "8(x2),4" stands for 8, 8 and 4
    tasks_by_node = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        tasks_by_node += [int(tasks)] * int(nodes or 1)
    if not tasks_by_node:
        return 1
    return tasks_by_node[int(os.environ.get("SLURM_NODEID", 0))]


@contextmanager
def explaining_workers() -> Iterator[None]:
    """Turns the failure of a loader worker into a `UserError`."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("DataLoader (worker|timed out)|shared memory", str(error)):
            raise
        raise UserError(
            f"A loader worker died or stalled: {first_line(error)}.\nCheck the memory, "
            f"{SHARED_MEMORY} and the images' disk, or lower train_dataloader.num_workers."
        ) from None
