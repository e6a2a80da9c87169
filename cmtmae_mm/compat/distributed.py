"""Distributed training on CPUs, and after a restart by torchrun.

Can go when mmengine starts and wraps processes without a GPU, and when torchrun gives restarted
processes an empty store.
"""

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
    """Does the work of mmengine's `init_dist`, which needs a GPU."""
    if launcher == "slurm":
        _set_torch_variables_from_slurm()
    if not dist.is_initialized():
        dist.init_process_group("gloo", **options)


def _set_torch_variables_from_slurm() -> None:
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["WORLD_SIZE"] = os.environ["SLURM_NTASKS"]
    os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    command = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
    hosts = subprocess.check_output(command, text=True).split()
    os.environ.setdefault("MASTER_ADDR", hosts[0])


def wrap_on_cpu(model: nn.Module, options: dict[str, Any]) -> nn.Module:
    """Wraps a model for DDP as mmengine does, but without naming a GPU."""
    options = {"broadcast_buffers": False, **options}
    options.pop("type", None)
    return MMDistributedDataParallel(revert_sync_batchnorm(model), **options)


def fresh_store_options() -> dict[str, Any]:
    """Returns options for `init_process_group` that hide the keys of an earlier attempt.

    They are empty unless torchrun may restart this process.
    """
    may_restart = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) != 0
    if dist.is_initialized() or not may_restart:
        return {}
    store, rank, world_size = next(dist.rendezvous("env://"))
    # The restart count will not do as the prefix, since each node keeps its own.
    prefix = _hand_out_prefix(store, world_size) if rank == 0 else _ask_for_prefix(store, rank)
    return {"store": dist.PrefixStore(prefix, store), "rank": rank, "world_size": world_size}


def _hand_out_prefix(store: Any, world_size: int) -> str:
    """Makes a new prefix, and answers the other ranks with it until all have joined."""
    prefix = uuid4().hex
    while store.add(f"joined/{prefix}", 0) < world_size - 1:
        for rank in range(1, world_size):
            question = store.get(f"asking/{rank}").decode()
            store.set(f"answer/{question}", prefix)  # an answer to a dead process does no harm
        time.sleep(0.1)
    return prefix


def _ask_for_prefix(store: Any, rank: int) -> str:
    question = uuid4().hex  # so that no answer to an earlier attempt fits
    store.set(f"asking/{rank}", question)
    prefix = store.get(f"answer/{question}").decode()
    store.add(f"joined/{prefix}", 1)
    return prefix
