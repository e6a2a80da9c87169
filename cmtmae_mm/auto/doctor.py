"""Checks of the installation."""

import importlib.util
import platform
import shutil
from collections.abc import Iterator
from typing import NamedTuple

import torch
from mmpretrain.registry import MODELS

from cmtmae_mm.compat.installs import EXTRAS, PROVIDERS, clashes, installed
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.teachers.names import teacher_config
from cmtmae_mm.runtime.devices import cores, has_bf16

LIBRARIES = ("cmtmae_mm", "torch", "torchvision", "timm", "open_clip_torch", "pillow", "numpy")
DEFAULT_TEACHERS = {
    "facebook/dinov2-small": "mini and small",
    "ViT-B-16-quickgelu:openai": "base",
}


class Finding(NamedTuple):
    level: str  # ok, note or problem
    text: str


def examine(teacher: str | None = None) -> Iterator[Finding]:
    yield Finding("ok", f"Python {platform.python_version()}, {_versions(*LIBRARIES)}")
    for module, providers in PROVIDERS.items():
        if versions := _versions(*providers):
            yield Finding("ok", versions)
        elif module in EXTRAS:
            yield Finding("note", f"No {module}. To add it: pip install -e '.[{EXTRAS[module]}]'")
    yield from (Finding("problem", clash) for clash in clashes())
    if importlib.util.find_spec("mmcv._ext") is None:
        yield Finding(
            "note", "mmcv has no compiled operators; torchvision serves NMS and RoIAlign."
        )
    yield from _devices()
    for name, models in ({teacher: "chosen"} if teacher else DEFAULT_TEACHERS).items():
        try:
            MODELS.build({**teacher_config(name), "grid": (14, 14)})
            yield Finding("ok", f"The teacher {name} ({models}) loads.")
        except UserError as error:
            yield Finding("problem", f"Teacher ({models}): {' '.join(str(error).splitlines())}")


def _versions(*distributions: str) -> str:
    return ", ".join(f"{name} {version}" for name, version in installed(*distributions).items())


def _devices() -> Iterator[Finding]:
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        precision = "bf16" if has_bf16() else "fp32 only"
        yield Finding(
            "ok", f"GPU {index}: {card.name}, {card.total_memory / 2**30:.0f} GiB, {precision}"
        )
    if torch.cuda.is_available():
        return
    if shutil.which("nvidia-smi"):
        yield Finding(
            "problem",
            "There is an NVIDIA driver, but torch sees no GPU. Check CUDA_VISIBLE_DEVICES, and "
            "install the torch build for the CUDA version that `nvidia-smi` shows.",
        )
    else:
        yield Finding("note", f"No GPU; {cores()} CPU cores, which suit --model mini.")
