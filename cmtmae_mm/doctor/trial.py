"""Ends a run after a few steps, and records what `cmtmae doctor --train` reports."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from mmpretrain.registry import HOOKS
from torch import Tensor

from cmtmae_mm.engine.loop import PretrainLoop
from cmtmae_mm.engine.optim.wrapper import precision_of
from cmtmae_mm.engine.pretrain_runner import PretrainHook, PretrainRunner
from cmtmae_mm.runtime.devices import peak_memory
from cmtmae_mm.runtime.files import read_json, write_json

TRIAL_FILE = "trial.json"
INTERVAL = 4  # steps; the first interval allocates, tunes and compiles, and the second is timed
SAVED_STEP = 2 * INTERVAL
LAST_STEP = SAVED_STEP + 2
FEWEST_STEPS_A_ROUND = 4  # when the loader is timed


class Trial(NamedTuple):
    """What the first steps of one stage showed. Speeds are over all ranks."""

    first_step: int
    images: int  # in the data set
    step_size: int
    micro_batch: int
    precision: str
    images_per_second: float
    loader_images_per_second: float
    times_seen: int  # of each crop that is loaded
    peak_bytes: int  # of the rank that needs most
    losses: list[float]  # of the steps after `SAVED_STEP`
    norms: list[float]  # at the end: of the weights, and of each kind of optimiser state

    @classmethod
    def read(cls, work_dir: str) -> "Trial":
        return cls(**read_json(Path(work_dir, TRIAL_FILE)))


@HOOKS.register_module()
class TrialHook(PretrainHook):
    """Stops the run at `LAST_STEP`, and writes its `Trial`. Needs `log_interval=INTERVAL`.

    Args:
        resumable: Save at `SAVED_STEP`, so that a second run can repeat the steps after it.
    """

    priority = "LOWEST"  # the step is complete, and can be saved

    def __init__(self, resumable: bool = False) -> None:
        self.resumable = resumable
        self.losses: list[float] = []

    def before_train(self, runner: PretrainRunner) -> None:
        self.first_step = runner.iter
        if torch.cuda.is_available():
            runner.train_loop.synchronise = torch.cuda.synchronize

    def after_train_iter(
        self, runner: PretrainRunner, *args: Any, outputs: dict, **kwargs: Any
    ) -> None:
        step = runner.iter + 1
        if step == SAVED_STEP and self.resumable:
            runner.save_step(step)
        if step > SAVED_STEP:
            self.losses.append(float(outputs["loss"]))
        runner.train_loop.stop_training = step == LAST_STEP

    def after_train(self, runner: PretrainRunner) -> None:
        loop = runner.train_loop
        speeds = {
            row["step"]: row["images_per_second"]
            for row in loop.history
            if "images_per_second" in row
        }
        trial = Trial(
            first_step=self.first_step,
            images=len(loop.dataset),
            step_size=loop.sampler.step_size,
            micro_batch=loop.micro_batches.size,
            precision=precision_of(runner.optim_wrapper),
            images_per_second=speeds[SAVED_STEP],
            loader_images_per_second=min(loop.ranks.gather(_loader_speed(loop))),
            times_seen=loop.store.cycles.times_seen if loop.store else 1,
            peak_bytes=max(loop.ranks.gather(peak_memory())),
            losses=self.losses,
            norms=_norms(runner),
        )
        if runner.rank == 0:
            write_json(Path(runner.work_dir, TRIAL_FILE), trial._asdict())


def _loader_speed(loop: PretrainLoop) -> float:
    """Times the loader alone, since prefetching hides a slow one for longer than a trial lasts.

    Workers deliver in rounds. The first of the three includes their start, and is not timed.
    """
    steps_a_round = max(FEWEST_STEPS_A_ROUND, loop.dataloader.num_workers)
    loop.ranks.wait()
    with closing(loop.dataloader.stream(LAST_STEP, LAST_STEP + 3 * steps_a_round)) as stream:
        arrivals = [perf_counter() for _ in stream]
    seconds = arrivals[-1] - arrivals[steps_a_round - 1]
    return 2 * steps_a_round * loop.sampler.step_size / seconds


def _norms(runner: PretrainRunner) -> list[float]:
    """Returns the norm of the weights, and then that of each kind of optimiser state."""
    norms = [_total_norm(runner.bare_model.state_dict().values())]
    states = runner.optim_wrapper.optimizer.state.values()
    for kind in sorted(set().union(*states)):
        norms.append(_total_norm(state.get(kind) for state in states))
    return norms


def _total_norm(values: Iterable[Any]) -> float:
    tensors = [value.float() for value in values if isinstance(value, Tensor)]
    return float(torch.nn.utils.get_total_norm(tensors))
