"""A few real steps of what `cmtmae pretrain` would train on this machine."""

import statistics
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

from mmengine.hooks import Hook

from cmtmae_mm.auto.plan import plan
from cmtmae_mm.auto.request import Request
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.engine.optim.wrapper import precision_of
from cmtmae_mm.runtime.devices import GIB, peak_memory

STEPS = 3  # the first one allocates and tunes, and is not timed


class _Clock(Hook):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def before_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        self._started = perf_counter()

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        self.loss = runner.train_loop.means["loss"]  # which has waited for the device
        self.seconds.append(perf_counter() - self._started)


def time_a_step(teacher: str | None) -> str:
    """Stage 2 of the paper's recipe, which uses every part, on the sample photos."""
    with tempfile.TemporaryDirectory() as folder:
        request = Request(None, None, "paper", teacher, 2 * STEPS, None, None, None, None, 1, 0)
        config = plan(request, Path(folder)).stages[1]
        config.work_dir, config.model.stage1_from = folder, folder
        config.train_cfg.log_interval, config.default_hooks = 1, {}
        config.log_level = "ERROR"
        runner: Any = build_runner(config)
        runner._has_loaded = True  # random weights stand in for stage 1's
        runner.register_hook(clock := _Clock())
        runner.train()
    batch, spec = runner.train_loop.sampler.step_size, runner.bare_model.encoder_weights().spec
    return (
        f"A training step works: {spec.depth} blocks of width {spec.width} at "
        f"{spec.image_size[0]} px in {precision_of(runner.optim_wrapper)}, {batch} images, loss "
        f"{clock.loss:.2f}, {batch / statistics.median(clock.seconds[1:]):,.0f} images/s, "
        f"{peak_memory() / GIB:.1f} GiB at most."
    )
