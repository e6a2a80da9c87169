"""What this machine offers."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine.model import is_model_wrapper

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.gpus import check_gpus, unusable_gpu

GIB = 2**30
MEMORY_LIMITS = [Path("/sys/fs/cgroup", n) for n in ("memory.max", "memory/memory.limit_in_bytes")]
INSTRUCTIONS_BEFORE_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def best_device() -> torch.device:
    """For inference, which falls back to the CPU."""
    if problem := unusable_gpu():
        warn(f"This runs on the CPU. {problem}")
    return torch.device("cuda" if torch.cuda.is_available() and not problem else "cpu")


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def has_bf16() -> bool:
    """True on Ampere and later GPUs."""
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bf16() -> bool:
    """Whether it has the instructions, and oneDNN, which runs them, is allowed to."""
    newest = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    if newest in INSTRUCTIONS_BEFORE_BF16:
        return False
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def auto_precision() -> str:
    """The fastest for training, which is what `auto` means in a config."""
    if not torch.cuda.is_available():
        return "bf16" if cpu_has_bf16() else "fp32"
    if has_bf16():
        return "bf16"
    return "fp16" if torch.cuda.get_device_capability() >= (7, 0) else "fp32"


@contextmanager
def tf32_matmuls() -> Iterator[None]:
    """fp32 products on tensor cores, which torch allows convolutions alone by default."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def peak_memory() -> int:
    """In bytes: this process's on its GPU, or else on the host."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)  # absent on macOS
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def host_memory() -> int:
    """In bytes: the machine's, a container's limit, or a Slurm job's."""
    limits = [file.read_text().strip() for file in MEMORY_LIMITS if file.is_file()]
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    job = 2**20 * int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or whole
    return min([whole, job, *(int(limit) for limit in limits if limit.isdigit())])


def keep_freed_memory() -> None:
    """Has glibc reuse freed blocks. On a CPU, each step would fault its tensors' pages in anew."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def unwrapped(model: torch.nn.Module) -> Any:
    """The model within a distributed wrapper."""
    return model.module if is_model_wrapper(model) else model


MOST_CPU_PROCESSES = 8  # or one for each core


def check_devices(devices: int) -> None:
    if 0 < (gpus := torch.cuda.device_count()) < devices:
        raise UserError(f"--devices is {devices}, but there are {gpus} GPUs.")
    most = max(MOST_CPU_PROCESSES, cores(), gpus)
    if not 1 <= devices <= most:
        raise UserError(f"--devices is {devices}; it must be above zero, from 1 to {most:,}.")
    check_gpus()
