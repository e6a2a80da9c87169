"""Checks of the installation."""

import importlib.util
import platform
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from mmpretrain.registry import MODELS

from cmtmae_mm.compat.installs import EXTRAS, PROVIDERS, clashes, installed
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.engine.optim.wrapper import precision_of
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.models.teachers.names import teacher_config
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.runtime.compiling import compiling_failure
from cmtmae_mm.runtime.devices import GIB, auto_precision, cores, peak_memory
from cmtmae_mm.runtime.gpus import unusable_gpu
from cmtmae_mm.runtime.workers import SHARED_MEMORY, loader_workers, workers_that_fit

STEPS = 3  # the first one allocates and tunes, and is not timed


def time_a_step(teacher: str | None) -> str:
    """Stage 2 of the paper's recipe, which uses every part, on the sample photos."""
    with tempfile.TemporaryDirectory() as folder:
        request = PretrainRequest(recipe="paper", teacher=teacher, epochs=2 * STEPS)
        config = plan(request, Path(folder)).stages[1]
        config.work_dir, config.model.stage1_from = folder, folder
        config.train_cfg.log_interval, config.default_hooks = 1, {}
        config.log_level = "ERROR"
        runner = build_runner(config)
        runner._has_loaded = True  # random weights stand in for stage 1's
        runner.train()
    batch, spec = runner.train_loop.sampler.step_size, runner.bare_model.encoder_weights().spec
    rows = runner.train_loop.history
    speed = statistics.median(row["images_per_second"] for row in rows[1:])
    return (
        f"A training step works: {spec.depth} blocks of width {spec.width} at "
        f"{spec.image_size[0]} px in {precision_of(runner.optim_wrapper)}, {batch} images, loss "
        f"{rows[-1]['loss']:.2f}, {speed:,.0f} images/s, {peak_memory() / GIB:.1f} GiB at most."
    )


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
