"""What this machine offers."""

import os

import torch


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bf16() -> bool:
    """True on Ampere and later GPUs. Older ones and CPUs train in fp32."""
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)  # absent on macOS
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def loader_workers(devices: int = 1) -> int:
    """Decoding processes for each device. On a CPU they would only take cores from the model."""
    return min(12, max(1, cores() // devices - 1)) if torch.cuda.is_available() else 0
