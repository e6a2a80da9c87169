"""What this machine offers: devices, precisions, cores and memory."""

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
MOST_CPU_PROCESSES = 8  # or one for each core
FIRST_WITH_TENSOR_CORES = (7, 0)  # Volta's compute capability
INSTRUCTIONS_BEFORE_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
CGROUP_MEMORY_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
# The parameters of `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


# Devices.


def best_device() -> torch.device:
    """Returns the device for inference: the GPU if torch can use it, and else the CPU."""
    problem = unusable_gpu()
    if problem:
        warn(f"This runs on the CPU. {problem}")
        return torch.device("cpu")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def check_devices(devices: int) -> None:
    """Refuses a number of training processes that this machine cannot run."""
    gpus = torch.cuda.device_count()
    if 0 < gpus < devices:
        raise UserError(f"--devices is {devices}, but there are {gpus} GPUs.")
    most = max(MOST_CPU_PROCESSES, cores(), gpus)
    if not 1 <= devices <= most:
        raise UserError(f"--devices is {devices}; it must be above zero, from 1 to {most:,}.")
    check_gpus()


def unwrapped(model: torch.nn.Module) -> Any:
    """Returns the model without its distributed wrapper, if it has one."""
    return model.module if is_model_wrapper(model) else model


# Precision.


def auto_precision() -> str:
    """Returns the fastest precision for training, which is what `auto` means in a config."""
    if not torch.cuda.is_available():
        return "bf16" if cpu_has_bf16() else "fp32"
    if has_bf16():
        return "bf16"
    return "fp16" if torch.cuda.get_device_capability() >= FIRST_WITH_TENSOR_CORES else "fp32"


def has_bf16() -> bool:
    """Whether there is a GPU with bf16, which means Ampere or later."""
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bf16() -> bool:
    """Whether the CPU has bf16 instructions, and oneDNN is allowed to use them."""
    newest_allowed = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    if newest_allowed in INSTRUCTIONS_BEFORE_BF16:
        return False
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@contextmanager
def tf32_matmuls() -> Iterator[None]:
    """Runs fp32 matrix products on tensor cores. By default, only convolutions do."""
    was_allowed = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = was_allowed


# Cores and memory.


def cores() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def host_memory() -> int:
    """Returns the bytes of memory that the machine, its container and its Slurm job all allow."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    job_mib = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    if job_mib:
        limits.append(job_mib * 2**20)
    for file in filter(Path.is_file, CGROUP_MEMORY_LIMITS):
        limit = file.read_text().strip()
        if limit.isdigit():  # or else it is "max"
            limits.append(int(limit))
    return min(limits)


def peak_memory() -> int:
    """Returns the most bytes that this process has held on its GPU, or else on the host."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def keep_freed_memory() -> None:
    """Has glibc reuse freed blocks. On a CPU, each step would fault its tensors' pages in anew."""
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc" and not torch.cuda.is_available():
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
