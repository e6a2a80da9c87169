"""What this machine offers."""

import ctypes
import os
import platform
from pathlib import Path
from typing import Any

import torch
from mmengine.model import is_model_wrapper

GIB = 2**30
DEVICE_FILES = Path("/dev")
MEMORY_LIMITS = [Path("/sys/fs/cgroup", n) for n in ("memory.max", "memory/memory.limit_in_bytes")]
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bf16() -> bool:
    """True on Ampere and later GPUs."""
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def auto_precision() -> str:
    """What `auto` means in a config. On a CPU that is always fp32."""
    if has_bf16():
        return "bf16"
    tensor_cores = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 0)
    return "fp16" if tensor_cores else "fp32"


def fastest_precision() -> str:
    return "bf16" if not torch.cuda.is_available() and cpu_has_bf16() else auto_precision()


def unusable_gpu() -> str | None:
    """Why an NVIDIA GPU that is present and not hidden will not be used."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or hidden or not any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return None
    cause = (
        f"cannot use it. Its driver may be too old for CUDA {torch.version.cuda}"
        if torch.version.cuda
        else "is a build for CPUs"
    )
    return (
        f"There is an NVIDIA GPU, but torch {torch.__version__} {cause}. Install the build for "
        "the CUDA version that `nvidia-smi` shows, or set CUDA_VISIBLE_DEVICES= to use the CPU."
    )


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)  # absent on macOS
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def host_memory() -> int:
    """In bytes: the machine's, or a container's limit."""
    limits = [file.read_text().strip() for file in MEMORY_LIMITS if file.is_file()]
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([whole, *(int(limit) for limit in limits if limit.isdigit())])


def keep_freed_memory() -> None:
    """Has glibc reuse freed blocks. On a CPU, each step would fault its tensors' pages in anew."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def unwrapped(model: torch.nn.Module) -> Any:
    """The model within a distributed wrapper."""
    return model.module if is_model_wrapper(model) else model
