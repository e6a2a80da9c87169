"""What this machine offers."""

import ctypes
import os
import platform
from typing import Any

import torch
from mmengine.model import is_model_wrapper

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bf16() -> bool:
    """True on Ampere and later GPUs. Older ones and CPUs train in fp32."""
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)  # absent on macOS
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def loader_workers(processes: int | None = None) -> int:
    """Decoders for each of a node's training processes. On a CPU they would starve the model."""
    if not torch.cuda.is_available():
        return 0
    processes = processes or int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # set by torchrun
    available = min(cores(), int(os.environ.get("SLURM_CPUS_PER_TASK", cores())))
    return min(12, max(1, available // processes - 1))


def keep_freed_memory() -> None:
    """Has glibc reuse freed blocks. On a CPU, each step would fault its tensors' pages in anew."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def unwrapped(model: torch.nn.Module) -> Any:
    """The model within a distributed wrapper."""
    return model.module if is_model_wrapper(model) else model
