"""`cmtmae doctor`: checks of the libraries, the devices, the teachers and a training step."""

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
from cmtmae_mm.models.teachers.pretrained import teacher_config
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.runtime.compiling import compiling_failure
from cmtmae_mm.runtime.devices import GIB, auto_precision, cores, peak_memory
from cmtmae_mm.runtime.gpus import unusable_gpu
from cmtmae_mm.runtime.workers import SHARED_MEMORY, loader_workers, workers_that_fit

LIBRARIES = ("cmtmae_mm", "torch", "torchvision", "timm", "open_clip_torch", "pillow", "numpy")
DEFAULT_TEACHERS = {  # with the models that they teach
    "facebook/dinov2-small": "mini and small",
    "ViT-B-16-quickgelu:openai": "base",
}
STEPS = 3  # the first one allocates and tunes, and is not timed


class Finding(NamedTuple):
    level: str  # ok, note or problem
    text: str


def examine(teacher: str | None = None) -> Iterator[Finding]:
    """Yields each finding as soon as it is known, since the later ones are slow."""
    yield from _examine_libraries()
    yield from _examine_devices()
    teachers = {teacher: "chosen"} if teacher else DEFAULT_TEACHERS
    for name, students in teachers.items():
        yield _examine_teacher(name, students)
    try:
        yield Finding("ok", _time_a_step(teacher))
    except (UserError, RuntimeError) as error:
        yield Finding("problem", f"A training step failed: {first_line(error)}.")


def _examine_libraries() -> Iterator[Finding]:
    yield Finding("ok", f"Python {platform.python_version()}, {_versions(*LIBRARIES)}")
    for module, providers in PROVIDERS.items():
        versions = _versions(*providers)
        if versions:
            yield Finding("ok", versions)
        elif module in EXTRAS:
            yield Finding("note", f"No {module}. To add it: pip install -e '.[{EXTRAS[module]}]'")
    for clash in clashes():
        yield Finding("problem", clash)
    if importlib.util.find_spec("mmcv._ext") is None:
        yield Finding(
            "note", "mmcv has no compiled operators; torchvision serves NMS and RoIAlign."
        )


def _versions(*distributions: str) -> str:
    return ", ".join(f"{name} {version}" for name, version in installed(*distributions).items())


def _examine_devices() -> Iterator[Finding]:
    precision = auto_precision()
    gpu_problem = unusable_gpu()
    if gpu_problem:
        yield Finding("problem", _on_one_line(gpu_problem))
    if not torch.cuda.is_available():
        yield Finding("note", f"No GPU; {cores()} CPU cores in {precision}, which suit mini.")
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        memory = f"{card.total_memory / GIB:.0f} GiB"
        yield Finding("ok", f"GPU {index}: {card.name}, {memory}, {precision}")
    workers = loader_workers()
    if workers_that_fit(workers) < workers:
        yield Finding("problem", f"{SHARED_MEMORY} is too small for {workers} loader workers.")
    failure = compiling_failure(torch.device("cuda"))
    if failure:
        yield Finding("note", f"torch.compile fails, so long runs are slower: {failure}.")


def _examine_teacher(name: str, students: str) -> Finding:
    try:
        MODELS.build({**teacher_config(name), "grid": (14, 14)})
    except UserError as error:
        return Finding("problem", f"Teacher ({students}): {_on_one_line(str(error))}")
    return Finding("ok", f"The teacher {name} ({students}) loads.")


def _on_one_line(message: str) -> str:
    return " ".join(message.splitlines())


def _time_a_step(teacher: str | None) -> str:
    """Runs a few steps of the paper's stage 2, which uses every part, on the sample photos.

    It stays in this process and skips stage 1. A rehearsal would take seven times the steps.
    """
    with tempfile.TemporaryDirectory() as folder:
        # The sample photos fill one step, and stage 2 has half of the epochs.
        request = PretrainRequest(recipe="paper", teacher=teacher, epochs=2 * STEPS)
        config = plan(request, Path(folder)).stages[1]
        config.work_dir = config.model.stage1_from = folder
        config.train_cfg.log_interval = 1
        config.default_hooks = {}
        config.log_level = "ERROR"
        runner = build_runner(config)
        runner._has_loaded = True  # random weights stand in for stage 1's
        runner.train()
    loop = runner.train_loop
    spec = runner.bare_model.encoder_weights().spec
    speed = statistics.median(row["images_per_second"] for row in loop.history[1:])
    return (
        f"A training step works: {spec.depth} blocks of width {spec.width} at "
        f"{spec.image_size[0]} px in {precision_of(runner.optim_wrapper)}, "
        f"{loop.sampler.step_size} images, loss {loop.history[-1]['loss']:.2f}, "
        f"{speed:,.0f} images/s, {peak_memory() / GIB:.1f} GiB at most."
    )
