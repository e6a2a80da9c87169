"""Whether the installed torch can train on this machine's GPUs, and which torch could."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

from cmtmae_mm.errors import UserError

DEVICE_FILES = Path("/dev")
NO_VISIBLE_DEVICES = ("", "-1", "NoDevFiles")  # as values of CUDA_VISIBLE_DEVICES
DEFAULT_TORCH = "pip install --force-reinstall torch torchvision"
# This build runs on drivers from 525, and has kernels for cards from Maxwell to Hopper.
CUDA_12_TORCH = f"{DEFAULT_TORCH} --index-url https://download.pytorch.org/whl/cu126"


def check_gpus(processes: int = 1) -> None:
    """Refuses GPUs that are unusable, or too few for the node's processes. None at all is fine."""
    gpus = torch.cuda.device_count()
    if 0 < gpus < processes:
        visible = "1 GPU" if gpus == 1 else f"{gpus} GPUs"
        raise UserError(
            f"{processes} processes were started on this node, which shows them {visible}.\n"
            "Start one for each GPU, or check CUDA_VISIBLE_DEVICES."
        )
    problem = unusable_gpu()
    if problem:
        raise UserError(problem)


def unusable_gpu() -> str | None:
    """Returns why an NVIDIA GPU that is present and not hidden cannot be used, and the fix."""
    return _missing_kernels() if torch.cuda.is_available() else _missing_cuda()


def _missing_cuda() -> str | None:
    if not _has_nvidia_gpu():
        return None
    cuda = torch.version.cuda
    if not cuda:
        return _explanation("is a build for CPUs", fix=f"Run `{DEFAULT_TORCH}`")
    fix = "Update the driver"
    major_version = int(cuda.partition(".")[0])
    if major_version > 12:
        fix += f", or run `{CUDA_12_TORCH}`"
    return _explanation(f"cannot use it. Its driver may be too old for CUDA {cuda}", fix)


def _has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in NO_VISIBLE_DEVICES:
        return False
    # Slurm leaves the files of cards that the job was not given, and denies access to them.
    return any(os.access(file, os.R_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*"))


class _Architecture(NamedTuple):
    """A compute capability that torch was built for."""

    capability: tuple[int, int]
    is_ptx: bool

    def runs_on(self, card: tuple[int, int]) -> bool:
        """Machine code runs on later cards of its generation, and PTX on every later card."""
        is_same_generation = self.capability[0] == card[0]
        return self.capability <= card and (self.is_ptx or is_same_generation)


def _missing_kernels() -> str | None:
    architectures = _built_architectures()
    if not architectures:  # as under ROCm
        return None
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    card = torch.cuda.get_device_capability(index)
    if any(architecture.runs_on(card) for architecture in architectures):
        return None
    oldest = min(architecture.capability for architecture in architectures)
    install = CUDA_12_TORCH if card < oldest else DEFAULT_TORCH
    name = f"{torch.cuda.get_device_name(index)} (compute capability {card[0]}.{card[1]})"
    return _explanation(f"has no kernels for the {name}", fix=f"Run `{install}`")


def _built_architectures() -> list[_Architecture]:
    names = " ".join(torch.cuda.get_arch_list())  # such as "sm_86 compute_90"
    return [
        _Architecture(capability=divmod(int(number), 10), is_ptx=kind == "compute")
        for kind, number in re.findall(r"(sm|compute)_(\d+)", names)
    ]


def _explanation(cause: str, fix: str) -> str:
    return (
        f"There is an NVIDIA GPU, but torch {torch.__version__} {cause}.\n"
        f"{fix}. To use the CPU, set CUDA_VISIBLE_DEVICES=-1."
    )
