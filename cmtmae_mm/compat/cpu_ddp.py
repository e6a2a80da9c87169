"""Distributed training on CPUs, where mmengine's launcher and wrapper assume CUDA.

Can go when mmengine falls back to gloo by itself.
"""

import os
import subprocess
from typing import Any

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
