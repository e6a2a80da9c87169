"""A few real steps of what `cmtmae pretrain` would train on this machine."""

import statistics
import tempfile
from pathlib import Path

from cmtmae_mm.auto.plan import plan
from cmtmae_mm.auto.request import PretrainRequest
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.engine.optim.wrapper import precision_of
from cmtmae_mm.runtime.devices import GIB, peak_memory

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
