"""Checks of the installation."""

import importlib.util
import platform
from collections.abc import Iterator
from typing import NamedTuple

import torch
from mmpretrain.registry import MODELS

from cmtmae_mm.auto.trial_step import time_a_step
from cmtmae_mm.compat.installs import EXTRAS, PROVIDERS, clashes, installed
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.models.teachers.names import teacher_config
from cmtmae_mm.runtime.compiling import compiling_failure
from cmtmae_mm.runtime.devices import auto_precision, cores
from cmtmae_mm.runtime.gpus import unusable_gpu
from cmtmae_mm.runtime.workers import SHARED_MEMORY, loader_workers, workers_that_fit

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
    try:
        yield Finding("ok", time_a_step(teacher))
    except (UserError, RuntimeError) as error:
        yield Finding("problem", f"A training step failed: {first_line(error)}.")


def _versions(*distributions: str) -> str:
    return ", ".join(f"{name} {version}" for name, version in installed(*distributions).items())


def _devices() -> Iterator[Finding]:
    precision = auto_precision()
    if problem := unusable_gpu():
        yield Finding("problem", " ".join(problem.splitlines()))
    if not torch.cuda.is_available():
        yield Finding("note", f"No GPU; {cores()} CPU cores in {precision}, which suit mini.")
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        memory = f"{card.total_memory / 2**30:.0f} GiB"
        yield Finding("ok", f"GPU {index}: {card.name}, {memory}, {precision}")
    if workers_that_fit(workers := loader_workers()) < workers:
        yield Finding("problem", f"{SHARED_MEMORY} is too small for {workers} loader workers.")
    if cause := compiling_failure(torch.device("cuda")):
        yield Finding("note", f"torch.compile fails, so long runs are slower: {cause}.")
