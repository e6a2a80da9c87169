"""The pre-training loop."""

import math
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.runner import EpochBasedTrainLoop
from mmpretrain.registry import LOOPS
from torch import Tensor

from cmtmae_mm.data.sampler import derive_seed
from cmtmae_mm.engine.news import News
from cmtmae_mm.engine.step_loader import StepBatch, StepLoader
from cmtmae_mm.errors import Interrupted, UserError
from cmtmae_mm.runtime.signals import StopRequest


@LOOPS.register_module()
class PretrainLoop(EpochBasedTrainLoop):
    """One iteration is one optimiser step, and all its randomness comes from the step number.

    A run therefore resumes exactly from any step, and nothing done between steps disturbs it.
    Hooks get the step's whole batch, and its losses as tensors.

    Args:
        max_epochs: May be a fraction.
        log_interval: How often `means` is read, which waits for the GPU.
        validation: mmengine's `val_begin`, `val_interval` and `dynamic_intervals`.
    """

    _iter: int
    _epoch: int
    dataloader: Any

    def __init__(
        self,
        runner: Any,
        dataloader: dict,
        max_epochs: float,
        log_interval: int = 20,
        **validation: Any,
    ) -> None:
        if not hasattr(runner, "save_step"):
            raise UserError("PretrainLoop needs runner_type='mmpretrain.PretrainRunner'.")
        if max_epochs <= 0 or dataloader["batch_size"] < 1 or log_interval < 1:
            raise UserError("max_epochs, batch_size and log_interval must all be above zero.")
        # With `diff_rank_seed`, the ranks must still agree on the order. Their masks always differ.
        self.seed = derive_seed(runner.ranks.gather(runner.seed)[0], runner.bare_model.stage)
        loader = StepLoader(dataloader, max_epochs, self.seed, runner)
        self.dataset, self.sampler = loader.dataset, loader.sampler
        super().__init__(runner, loader, math.ceil(self.sampler.steps / len(loader)), **validation)
        self._max_iters, self.log_interval = self.sampler.steps, log_interval
        self.ranks, self.stop = runner.ranks, StopRequest()
        self.news = News(self.ranks, log_interval)
        self.history: list[dict[str, float]] = []  # rows for the report; saved with checkpoints
        self.means: dict[str, float] | None = None  # since they were last read; else None
        self._stream: Any = None
        self._start_window()

    @property
    def damaged(self) -> dict[int, str]:
        """Image index to reason; saved with checkpoints."""
        return self.news.damaged

    def run(self) -> torch.nn.Module:
        accumulation, self._first = self.sampler.accumulation, self._iter
        self.runner.optim_wrapper.initialize_count_status(
            self.runner.model, self._iter * accumulation, self.max_iters * accumulation
        )
        with ExitStack() as self._cleanup:
            return super().run()

    def run_epoch(self) -> None:
        if self._stream is None:  # until now a signal could simply end the process
            self._cleanup.enter_context(self.stop.listening())
            stream = self.dataloader.stream(self._iter, self.max_iters)
            self._stream = self._cleanup.enter_context(closing(stream))
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        first = self._epoch * len(self.dataloader)
        while self._iter < min(first + len(self.dataloader), self.max_iters):
            self._run_step(self._iter - first)
            if self.news.signal_number:
                self.runner.save_step(self._iter)
                raise Interrupted(self.news.signal_number)
            if self.stop_training:
                break
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1

    def _run_step(self, index: int) -> None:
        runner, started = self.runner, time.perf_counter()
        try:
            batch = next(self._stream)
        except UserError:  # the images have gone
            if self._iter > self._first:
                runner.save_alone(self._iter)
            raise
        self._seconds["data"] += time.perf_counter() - started
        damaged = batch.data["damaged"]
        torch.manual_seed(derive_seed(self.seed, runner.rank, self._iter))
        runner.call_hook("before_train_iter", batch_idx=index, data_batch=batch.data)
        losses = self._train_on(batch)
        self._losses.append(torch.stack(list(losses.values())))
        done = self._iter + 1
        due = done % self.log_interval == 0 or done in (self._first + 1, self.max_iters)
        self.means = self._close_window(list(losses), started) if due else None
        if self.means:
            self.record(done, self.means)
        else:
            self._seconds["step"] += time.perf_counter() - started
        self.news.exchange(self.stop.signal_number, damaged, last=done == self.max_iters)
        runner.call_hook("after_train_iter", batch_idx=index, data_batch=batch.data, outputs=losses)
        self._iter = done

    def _train_on(self, batch: StepBatch) -> dict[str, Tensor]:
        runner, parts = self.runner, batch.split(self.sampler.accumulation)
        outputs = [runner.model.train_step(part, runner.optim_wrapper) for part in parts]
        return {
            name: torch.stack([each[name].detach() for each in outputs]).mean()
            for name in outputs[0]
        }

    def _start_window(self) -> None:
        self._losses: list[Tensor] = []
        self._seconds: dict[str, float] = defaultdict(float)

    def _close_window(self, names: list[str], step_started: float) -> dict[str, float]:
        """Means over the steps since the last call, and over the ranks."""
        losses, wrapper = torch.stack(self._losses).mean(0), self.runner.optim_wrapper
        all_reduce(losses, "mean")
        means = dict(zip(names, losses.tolist(), strict=True))
        self.runner.check_finite(means["loss"])
        seconds = self._seconds["step"] + time.perf_counter() - step_started
        if hasattr(wrapper, "grad_norm"):
            means["grad_norm"] = float(wrapper.grad_norm)
        means |= {
            "lr": wrapper.param_groups[-1]["lr"],  # with several groups, mmengine's base one
            "images_per_second": len(self._losses) * self.sampler.step_size / seconds,
            "data_wait": self._seconds["data"] / seconds,
        }
        self._start_window()
        return means

    def record(self, step: int, values: dict[str, float]) -> None:
        """Keeps measurements for the report, and sends them to the visualiser's back ends."""
        self.history.append({"stage": self.runner.bare_model.stage, "step": step, **values})
        self.runner.visualizer.add_scalars(dict(values), step=step)
