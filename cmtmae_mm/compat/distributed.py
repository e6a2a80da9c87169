"""Several processes on CPUs, and after a restart by torchrun."""

import os
import subprocess
import time
from typing import Any
from uuid import uuid4

import torch.distributed as dist
from mmengine.device import get_device
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from torch import nn


def on_cpu() -> bool:
    return get_device() == "cpu"


def join_gloo_group(launcher: str, **options: Any) -> None:
    if launcher == "slurm":
        os.environ["RANK"] = os.environ["SLURM_PROCID"]
        os.environ["WORLD_SIZE"] = os.environ["SLURM_NTASKS"]
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
        nodes = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
        os.environ.setdefault("MASTER_ADDR", subprocess.check_output(nodes, text=True).split()[0])
    if not dist.is_initialized():
        dist.init_process_group("gloo", **options)


def wrap_on_cpu(model: nn.Module, options: dict[str, Any]) -> nn.Module:
    options = {"broadcast_buffers": False, **options}
    options.pop("type", None)
    return MMDistributedDataParallel(revert_sync_batchnorm(model), **options)


def fresh_store_options() -> dict[str, Any]:
    """For `init_process_group`. Empty unless torchrun may restart this process."""
    if dist.is_initialized() or not int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        return {}
    store, rank, world_size = next(dist.rendezvous("env://"))
    prefix = _agree_on_prefix(store, rank, world_size)
    return {"store": dist.PrefixStore(prefix, store), "rank": rank, "world_size": world_size}


def _agree_on_prefix(store: Any, rank: int, world_size: int) -> str:
    """Rank 0's. The restart count will not do, since each node keeps its own."""
    own = uuid4().hex
    if rank:
        store.set(f"asking/{rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.add(f"joined/{prefix}", 1)
        return prefix
    while store.add(f"joined/{own}", 0) < world_size - 1:
        for other in range(1, world_size):  # an answer to a dead process does no harm
            store.set(f"answer/{store.get(f'asking/{other}').decode()}", own)
        time.sleep(0.1)
    return own
