"""The pre-training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_reduce
from mmengine.runner import BaseLoop
from mmpretrain.registry import DATASETS, LOOPS
from torch import Tensor
from torch.utils.data import DataLoader

from cmtmae_mm.data.sampler import StepSampler
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.devices import loader_workers
from cmtmae_mm.runtime.ranks import Ranks
from cmtmae_mm.runtime.signals import StopRequest, ignore_in_worker


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


@LOOPS.register_module()
class PretrainLoop(BaseLoop):
    """One iteration is one optimiser step, and all its randomness comes from the step number.

    A run therefore resumes exactly from any step, and nothing done between steps disturbs it.
    Hooks get `outputs` only every `log_interval` steps, since reading them waits for the GPU.

    Args:
        max_epochs: May be a fraction.
    """

    def __init__(
        self, runner: Any, dataloader: dict, max_epochs: float, log_interval: int = 20
    ) -> None:
        options = dict(dataloader)
        batch_size = options.pop("batch_size")
        if max_epochs <= 0 or batch_size < 1 or log_interval < 1:
            raise UserError("max_epochs, batch_size and log_interval must all be above zero.")
        self.seed = derive_seed(runner.seed, runner.bare_model.stage)
        supplied = {"size": runner.bare_model.input_size, "seed": self.seed}
        self.dataset = DATASETS.build(options.pop("dataset"), default_args=supplied)
        self.sampler = StepSampler(
            len(self.dataset),
            batch_size,
            max_epochs,
            self.seed,
            runner.accumulation,
            runner.rank,
            runner.world_size,
        )
        if options.get("num_workers") is None:
            options["num_workers"] = loader_workers()
        options.setdefault("pin_memory", torch.cuda.is_available())
        loader = DataLoader(
            self.dataset, None, sampler=self.sampler, worker_init_fn=ignore_in_worker, **options
        )
        super().__init__(runner, loader)
        self.max_epochs, self.max_iters = math.ceil(max_epochs), self.sampler.steps
        self.log_interval, self._iter = log_interval, 0
        self.ranks, self.stop = Ranks(), StopRequest()
        self.history: list[dict[str, float]] = []  # rows for the report; saved with checkpoints
        self.damaged: dict[int, str] = {}  # image index to reason; saved with checkpoints
        self._sums: dict[str, Tensor] = {}
        self._start_window()

    @property
    def iter(self) -> int:
        return self._iter

    @property
    def epoch(self) -> int:
        return self._iter // self.sampler.steps_per_epoch

    def run(self) -> torch.nn.Module:
        runner, accumulation = self.runner, self.sampler.accumulation
        self.sampler.start = self._iter
        runner.optim_wrapper.initialize_count_status(
            runner.model, self._iter * accumulation, self.max_iters * accumulation
        )
        runner.call_hook("before_train")
        runner.model.train()
        with self.stop.listening():
            batches: Any = iter(self.dataloader)
            try:
                self._start_window()
                while self._iter < self.max_iters:
                    self._run_step(batches)
            finally:  # the workers ignore the SIGTERM with which Python would end them
                getattr(batches, "_shutdown_workers", lambda: None)()
        runner.call_hook("after_train")
        return runner.model

    def _run_step(self, batches: Iterator[dict]) -> None:
        runner, started, damaged = self.runner, time.perf_counter(), {}
        runner.call_hook("before_train_iter", batch_idx=self._iter, data_batch=None)
        torch.manual_seed(derive_seed(self.seed, runner.rank, self._iter))
        for _ in range(self.sampler.accumulation):
            batch = self._next(batches)
            damaged.update(batch["damaged"])
            for name, value in runner.model.train_step(batch, runner.optim_wrapper).items():
                self._sums[name] = self._sums.get(name, 0) + value.detach()
        self._steps += 1
        done = self._iter + 1
        outputs = None
        if done % self.log_interval == 0 or done in (self.sampler.start + 1, self.max_iters):
            outputs = self._close_window(started)
        else:
            self._seconds["step"] += time.perf_counter() - started
        runner.call_hook(
            "after_train_iter",
            batch_idx=self._iter,
            data_batch={"damaged": damaged},
            outputs=outputs,
        )
        self._iter = done

    def _next(self, batches: Iterator[dict]) -> dict:
        started = time.perf_counter()
        try:
            return next(batches)
        except UserError as error:  # a worker's comes wrapped in its traceback
            raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None
        finally:
            self._seconds["data"] += time.perf_counter() - started

    def _start_window(self) -> None:
        self._sums, self._steps = {}, 0
        self._seconds: dict[str, float] = defaultdict(float)

    def _close_window(self, step_started: float) -> dict[str, float]:
        """Means over the steps since the last call, and over the ranks."""
        means = torch.stack(list(self._sums.values())) / (self._steps * self.sampler.accumulation)
        all_reduce(means, "mean")
        outputs = dict(zip(self._sums, means.tolist(), strict=True))
        self.runner.optim_wrapper.check_finite(outputs["loss"])
        seconds = self._seconds["step"] + time.perf_counter() - step_started
        outputs |= {
            "grad_norm": float(self.runner.optim_wrapper.grad_norm),
            "lr": self.runner.optim_wrapper.param_groups[0]["lr"],
            "images_per_second": self._steps * self.sampler.step_size / seconds,
            "data_wait": self._seconds["data"] / seconds,
        }
        self._start_window()
        return outputs

    def record(self, step: int, values: dict[str, float]) -> None:
        """Keeps measurements for the report, and sends them to the visualiser's back ends."""
        self.history.append({"stage": self.runner.bare_model.stage, "step": step, **values})
        self.runner.visualizer.add_scalars(dict(values), step=step)
