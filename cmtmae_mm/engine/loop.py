"""The pre-training loop."""

import math
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmpretrain.registry import LOOPS
from torch import Tensor

from cmtmae_mm.data.sampler import derive_seed
from cmtmae_mm.engine.batches import Batch, rows_in, split
from cmtmae_mm.engine.micro_batches import MicroBatches
from cmtmae_mm.engine.rank_sync import RankSync
from cmtmae_mm.engine.rolling_store import RollingStore
from cmtmae_mm.engine.step_loader import StepLoader
from cmtmae_mm.engine.step_runner import StepRunner
from cmtmae_mm.errors import Interrupted, UserError, check_keys
from cmtmae_mm.evaluation.health import gradient_shares
from cmtmae_mm.runtime.console import Progress
from cmtmae_mm.runtime.signals import StopRequest
from cmtmae_mm.weights.checkpoints import Record

MOST_IMAGES_FOR_SHARES = 32
STOCK_SCALARS = re.compile(r"(val|test)/.*|loss(_.*)?|(base_)?lr|(data_)?time|grad_norm|alpha")


@dataclass
class _Interval:
    """The steps since the losses were last read."""

    losses: list[Tensor] = field(default_factory=list)  # each step's, still on the device
    seconds: float = 0.0
    seconds_waiting: float = 0.0  # for the loader


@LOOPS.register_module()
class PretrainLoop(EpochBasedTrainLoop):
    """One iteration is one optimiser step, and all its randomness comes from the step number.

    A run therefore resumes exactly from any step, and nothing done between steps disturbs it.
    Hooks get the step's whole batch, and its losses as tensors.

    Args:
        max_epochs: May be a fraction.
        log_interval: How often `means` is read, which waits for the GPU.
        store: `RollingStore`'s options, to show each crop several times.
        validation: mmengine's `val_begin`, `val_interval` and `dynamic_intervals`.
    """

    _iter: int
    _epoch: int
    runner: StepRunner
    dataloader: StepLoader

    def __new__(cls, runner: Runner, dataloader: Any, max_epochs: float, **options: Any) -> Any:
        """mmpretrain's vis_scheduler.py runs the schedule with a list in place of the loader."""
        if not isinstance(dataloader, list):
            return super().__new__(cls)
        if len(dataloader) < 2:  # it counts the images only for mmengine's own loop
            raise UserError("Give vis_scheduler.py a --dataset-size of at least two batches.")
        return EpochBasedTrainLoop(runner, dataloader, math.ceil(max_epochs))

    def __init__(
        self,
        runner: StepRunner,
        dataloader: dict,
        max_epochs: float,
        log_interval: int = 20,
        store: dict | None = None,
        **validation: Any,
    ) -> None:
        if not isinstance(runner, StepRunner):
            raise UserError("PretrainLoop needs runner_type='mmpretrain.PretrainRunner'.")
        if max_epochs <= 0 or dataloader["batch_size"] < 1 or log_interval < 1:
            raise UserError("max_epochs, batch_size and log_interval must all be above zero.")
        self.ranks = runner.ranks
        # With `diff_rank_seed`, the ranks must still agree on the order. Their masks always differ.
        first_ranks_seed = self.ranks.gather(runner.seed)[0]
        self.seed = derive_seed(first_ranks_seed, runner.bare_model.stage)

        loader = StepLoader(dataloader, max_epochs, self.seed, runner)
        self.dataset = loader.dataset
        self.sampler = loader.sampler
        super().__init__(runner, loader, math.ceil(self.sampler.steps / len(loader)), **validation)
        self._max_iters = self.sampler.steps
        self.store = None if store is None else self._build_store(store)
        self.micro_batches = MicroBatches(runner, loader.batch_size, self.sampler.accumulation)
        self._stream: Any = None
        self.stop_request = StopRequest()
        self.sync = RankSync(self.ranks, log_interval)

        self.log_interval = log_interval
        self.history: list[dict[str, float]] = []  # rows for the report; saved with checkpoints
        self.means: dict[str, float] | None = None  # None after a step that does not read them
        self.user_scalars: dict[str, float] = {}  # those of `means` that the message hub gave
        self.slowest_rank = 0  # the one whose `data_wait` is reported
        self.synchronise: Callable[[], None] = lambda: None  # a trial waits here, to time a GPU
        self._interval = _Interval()
        self._fill_seconds = 0.0  # that the frozen networks last took for a step's new crops

    def _build_store(self, options: dict) -> RollingStore:
        check_keys("train_cfg.store", options, ("times_seen", "steps", "gib", "mirror", "shift"))
        if options.get("mirror") and not getattr(self.dataset, "flip", True):
            raise UserError("dataset.flip is off, so set train_cfg.store.mirror=False too.")
        if not getattr(self.sampler, "drop_last", True):
            raise UserError(
                "train_cfg.store needs full steps. Set train_dataloader.drop_last=True."
            )
        return RollingStore(self.runner, self.sampler, **options)

    # Training.

    def run(self) -> torch.nn.Module:
        self._first_step = self._iter
        self.micro_batches.start()
        with ExitStack() as self._cleanup:
            return super().run()

    def run_epoch(self) -> None:
        if self._stream is None:  # it waits for the `before_train` hooks, which prepare the data
            self._open_stream()  # until now a signal could simply end the process
            self._cleanup.enter_context(self.stop_request.listening())
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        epoch_start = self._epoch * len(self.dataloader)
        epoch_end = min(epoch_start + len(self.dataloader), self.max_iters)
        while self._iter < epoch_end:
            self._run_step(batch_index=self._iter - epoch_start)
            if self.sync.signal_number:
                self.runner.save_step(self._iter)
                self.runner.call_hook("after_interrupt")  # for what can be lost to a kill
                raise Interrupted(self.sync.signal_number)
            if self.stop_training:
                break
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1

    def _run_step(self, batch_index: int) -> None:
        started = time.perf_counter()
        batch = self._next_batch()
        damaged = batch["damaged"]
        seed = derive_seed(self.seed, self.runner.rank, self._iter)
        torch.manual_seed(seed)
        self.runner.call_hook("before_train_iter", batch_idx=batch_index, data_batch=batch)

        losses = self.micro_batches.train_on(batch, seed)

        steps_done = self._iter + 1
        self._measure(steps_done, losses, batch, started)
        is_last = steps_done == self.max_iters
        self.sync.exchange(self.stop_request.signal_number, damaged, last=is_last)
        self.runner.call_hook(
            "after_train_iter", batch_idx=batch_index, data_batch=batch, outputs=losses
        )
        self._iter = steps_done

    # Batches.

    def _open_stream(self) -> None:
        """Starts the loader. A resumed run first stores again what its cycle has loaded so far."""
        if not self.store or self._iter >= self.max_iters:
            self._start_loader(self._iter, self.max_iters)
            return
        cycles = self.store.cycles
        place = cycles.place(self._iter)
        self._start_loader(place.cycle * cycles.round_steps, cycles.loading_steps)
        steps_stored = place.position if place.round == 0 else place.round_steps
        is_quiet = not steps_stored or self.runner.rank > 0
        positions = Progress(
            range(steps_stored), desc="Refilling the store, step", disable=is_quiet
        )
        for position in positions:
            self._fill(self.store, position, next(self._stream))

    def _start_loader(self, start: int, stop: int) -> None:
        self._stream = self._cleanup.enter_context(closing(self.dataloader.stream(start, stop)))

    def _next_batch(self) -> Batch:
        if not self.store:
            return self._load()
        place = self.store.cycles.place(self._iter)
        damaged = {}
        if place.round == 0:
            if place.position == 0:
                self.store.begin_cycle()
            new_crops = self._load()
            damaged = new_crops["damaged"]
            self._fill(self.store, place.position, new_crops)
            self._interval.seconds -= self._fill_seconds
        # The reported speed spreads the frozen passes over the steps that they serve.
        self._interval.seconds += self._fill_seconds / self.store.cycles.times_seen
        return self.store.batch(self._iter) | {"damaged": damaged}

    def _load(self) -> Batch:
        started = time.perf_counter()
        try:
            batch = next(self._stream)
        except UserError:  # the images have gone, or a worker has
            if self._iter > self._first_step:
                self.runner.save_step_alone(self._iter)
            raise
        self._interval.seconds_waiting += time.perf_counter() - started
        return batch

    def _fill(self, store: RollingStore, position: int, batch: Batch) -> None:
        self.synchronise()
        started = time.perf_counter()
        store.add(position, batch)
        self.synchronise()
        self._fill_seconds = time.perf_counter() - started

    # Measurements.

    def _measure(self, step: int, losses: dict[str, Tensor], batch: Batch, started: float) -> None:
        """Adds a step to the interval, which ends at the first and last steps and when due."""
        self._interval.losses.append(torch.stack(list(losses.values())))
        self.means = None
        if step % self.log_interval and step not in (self._first_step + 1, self.max_iters):
            self._interval.seconds += time.perf_counter() - started
            return
        self.user_scalars = self._read_user_scalars()
        mean_losses = self._mean_losses(list(losses))
        self._interval.seconds += time.perf_counter() - started  # the GPU has finished by now
        self.means = {
            **self.user_scalars,
            **mean_losses,
            **self._optimiser_scalars(),
            **self._speed(),
            "alpha": self.runner.bare_model.target_alpha,
            **self._gradient_shares(batch),
        }
        self._interval = _Interval()
        self.record(step, self.means)

    def _read_user_scalars(self) -> dict[str, float]:
        """Returns the latest value of each scalar that a user's code put in the message hub."""
        scalars = {}
        for key, history in self.runner.message_hub.log_scalars.items():
            name = key.removeprefix("train/")
            if not STOCK_SCALARS.fullmatch(name):
                scalars[name] = float(history.current())
        return scalars

    def _mean_losses(self, names: list[str]) -> dict[str, float]:
        """Returns the means over the interval and the ranks, and stops a run that has diverged."""
        losses = torch.stack(self._interval.losses).mean(0)
        all_reduce(losses, "mean")
        means = dict(zip(names, losses.tolist(), strict=True))
        self.runner.check_finite(means["loss"])
        return means

    def _optimiser_scalars(self) -> dict[str, float]:
        wrapper = self.runner.optim_wrapper
        scalars = {"grad_norm": float(wrapper.grad_norm)} if hasattr(wrapper, "grad_norm") else {}
        scalars["lr"] = wrapper.param_groups[-1]["lr"]  # with several groups, mmengine's base one
        return scalars

    def _speed(self) -> dict[str, float]:
        steps, seconds = len(self._interval.losses), self._interval.seconds
        waits = self.ranks.gather(self._interval.seconds_waiting / seconds)
        self.slowest_rank = waits.index(max(waits))
        return {
            "time": seconds / steps,
            "images_per_second": steps * self.sampler.step_size / seconds,
            "data_wait": max(waits),
        }

    def _gradient_shares(self, batch: Batch) -> dict[str, float]:
        """Returns each term's share of the encoder's gradient, on the batch's first images."""
        model = self.runner.bare_model
        names = [f"gradient_share_{term.name}" for term in model.terms]
        if len(names) == 1:
            return {names[0]: 1.0}
        rows = rows_in(batch)
        wanted = max(2, min(rows // 8, MOST_IMAGES_FOR_SHARES))
        images = min(wanted, rows, self.micro_batches.size)
        first_images = split(batch, math.ceil(rows / images))[0]
        with self.runner.optim_wrapper.optim_context(model):
            shares = gradient_shares(model, first_images)
        all_reduce(shares, "mean")
        return dict(zip(names, shares.tolist(), strict=True))

    def record(self, step: int, values: dict[str, float]) -> None:
        """Keeps measurements for the report, and sends them to the visualiser's back ends."""
        self.history.append({"stage": self.runner.bare_model.stage, "step": step, **values})
        self.runner.visualizer.add_scalars(dict(values), step=step)

    # The state in a checkpoint.

    @property
    def damaged(self) -> dict[int, str]:
        """Why each image that was skipped could not be read, by its index."""
        return self.sync.damaged

    def recorded(self) -> dict[str, Any]:
        """Returns the loop's part of a checkpoint's `Record`."""
        state = {"steps": self.max_iters, "history": self.history, "damaged": self.damaged}
        if self.store:
            state["window_encoder"] = self.store.state_dict()
        return state

    def restore(self, record: Record) -> None:
        self.history = record.history
        self.damaged.update(record.damaged)
        if self.store:
            self.store.load_state_dict(record.window_encoder)
