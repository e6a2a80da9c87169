"""Whether the installed torch can train on this machine's GPUs, and which torch could."""

import os
import re
from pathlib import Path

import torch

from cmtmae_mm.errors import UserError

DEVICE_FILES = Path("/dev")
DEFAULT_TORCH = "pip install --force-reinstall torch torchvision"
# It runs on drivers from 525, and has kernels for cards from Maxwell to Hopper.
CUDA_12_TORCH = f"{DEFAULT_TORCH} --index-url https://download.pytorch.org/whl/cu126"


def check_gpus(processes: int = 1) -> None:
    """For this many training processes on the node. Without a GPU they use the CPU."""
    if 0 < (gpus := torch.cuda.device_count()) < processes:
        raise UserError(
            f"{processes} processes were started on this node, which shows them {gpus} "
            f"GPU{'s' * (gpus > 1)}.\nStart one for each GPU, or check CUDA_VISIBLE_DEVICES."
        )
    if problem := unusable_gpu():
        raise UserError(problem)


def unusable_gpu() -> str | None:
    """Why an NVIDIA GPU that is present and not hidden cannot be used, and the cure."""
    if fault := _missing_kernels() if torch.cuda.is_available() else _missing_cuda():
        return f"There is an NVIDIA GPU, but torch {torch.__version__} {fault}"
    return None


def _missing_cuda() -> str | None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    # Slurm leaves the files of cards that the job was not given, and denies access to them.
    if hidden or not any(os.access(file, os.R_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*")):
        return None
    if not (cuda := torch.version.cuda):
        return _advised("is a build for CPUs", f"Run `{DEFAULT_TORCH}`")
    older = f", or run `{CUDA_12_TORCH}`" if int(cuda.partition(".")[0]) > 12 else ""
    cause = f"cannot use it. Its driver may be too old for CUDA {cuda}"
    return _advised(cause, f"Update the driver{older}")


def _missing_kernels() -> str | None:
    """Machine code runs on later cards of its generation, and PTX on every later card."""
    found = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not (built := [(kind, divmod(int(number), 10)) for kind, number in found]):
        return None  # as under ROCm
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    card = torch.cuda.get_device_capability(index)
    if any(own <= card and (kind == "compute" or own[0] == card[0]) for kind, own in built):
        return None
    other = CUDA_12_TORCH if card < min(own for _, own in built) else DEFAULT_TORCH
    name = f"{torch.cuda.get_device_name(index)} (compute capability {card[0]}.{card[1]})"
    return _advised(f"has no kernels for the {name}", f"Run `{other}`")


def _advised(cause: str, cure: str) -> str:
    return f"{cause}.\n{cure}. To use the CPU, set CUDA_VISIBLE_DEVICES=-1."
