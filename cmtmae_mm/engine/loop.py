"""The pre-training loop."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, cast

import torch
from mmengine.dist import all_reduce
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmpretrain.registry import LOOPS
from torch import Tensor

from cmtmae_mm.data.sampler import derive_seed
from cmtmae_mm.engine.batches import Batch, rows_in, split
from cmtmae_mm.engine.micro_batches import MicroBatches
from cmtmae_mm.engine.pretrain_runner import PretrainRunner
from cmtmae_mm.engine.rolling_store import RollingStore
from cmtmae_mm.engine.step_loader import StepLoader
from cmtmae_mm.errors import Interrupted, UserError, check_keys
from cmtmae_mm.evaluation.health import gradient_shares
from cmtmae_mm.runtime.console import Progress, warn
from cmtmae_mm.runtime.ranks import Ranks
from cmtmae_mm.runtime.signals import StopRequest
from cmtmae_mm.weights.checkpoints import Record

SECONDS_APART = 5  # well within the 30 that Slurm and older torchruns allow after a signal


class RankSync:
    """Its attributes are equal on all ranks.

    They exchange them every few seconds, and at least every `max_steps`, instead of at every step.
    """

    def __init__(self, ranks: Ranks, max_steps: int) -> None:
        self.ranks, self.max_steps = ranks, max_steps if ranks.several else 1
        self.signal_number = 0
        self.damaged: dict[int, str] = {}
        self.seconds = 0.0  # on rank 0's clock, since the first step ended
        self._started: float | None = None
        self._unshared: dict[int, str] = {}
        self._steps, self._due = 0, 1

    def exchange(self, signal_number: int, damaged: dict[int, str], last: bool) -> None:
        """Every rank calls it after every step."""
        self._unshared |= damaged
        self._steps += 1
        if self._steps < self._due and not last:
            return
        first, self._started = self._started is None, self._started or time.monotonic()
        own = signal_number, self._unshared, time.monotonic() - self._started
        signals, found, clocks = zip(*self.ranks.gather(own), strict=True)
        for reasons in found:
            for image in sorted(reasons.keys() - self.damaged.keys()):
                warn(f"Skipped: {reasons[image]}")
                self.damaged[image] = reasons[image]
        fitting = SECONDS_APART * self._steps / max(clocks[0] - self.seconds, 1e-6)
        self._due = 1 if first else max(1, min(self.max_steps, int(fitting)))
        self.signal_number, self.seconds = max(signals), clocks[0]
        self._unshared, self._steps = {}, 0


MOST_SHARE_IMAGES = 32
STOCK_SCALARS = r"(val|test)/.*|loss(_.*)?|(base_)?lr|(data_)?time|grad_norm|alpha"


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
    runner: PretrainRunner
    dataloader: StepLoader

    def __new__(cls, runner: Runner, dataloader: Any, max_epochs: float, **options: Any) -> Any:
        """mmpretrain's vis_scheduler.py runs the schedule with a list in place of the loader."""
        if isinstance(dataloader, list):
            return EpochBasedTrainLoop(runner, dataloader, math.ceil(max_epochs))
        return super().__new__(cls)

    def __init__(
        self,
        runner: PretrainRunner,
        dataloader: dict,
        max_epochs: float,
        log_interval: int = 20,
        store: dict | None = None,
        **validation: Any,
    ) -> None:
        if not isinstance(runner, PretrainRunner):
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
        self.sync = RankSync(self.ranks, log_interval)
        self.history: list[dict[str, float]] = []  # rows for the report; saved with checkpoints
        self.means: dict[str, float] | None = None  # since they were last read; else None
        self.user_scalars: dict[str, float] = {}  # those of `means` that the message hub gave
        self.store = None if store is None else self._build_store(store)
        self.micro_batches = MicroBatches(runner, loader.batch_size, self.sampler.accumulation)
        self.slowest_rank = 0  # the one whose `data_wait` is reported
        self._stream: Any = None
        self._fill_seconds = 0.0  # that the frozen networks last took for a step's new crops
        self.synchronise: Callable[[], None] = lambda: None  # a trial waits here, to time a GPU
        self._start_interval()

    def _build_store(self, options: dict) -> RollingStore:
        check_keys("train_cfg.store", options, ("times_seen", "steps", "gib", "mirror", "shift"))
        if options.get("mirror") and not getattr(self.dataset, "flip", True):
            raise UserError("dataset.flip is off, so set train_cfg.store.mirror=False too.")
        if not getattr(self.sampler, "drop_last", True):
            raise UserError(
                "train_cfg.store needs full steps. Set train_dataloader.drop_last=True."
            )
        return RollingStore(self.runner, self.sampler, **options)

    @property
    def damaged(self) -> dict[int, str]:
        """Image index to reason; saved with checkpoints."""
        return self.sync.damaged

    def recorded(self) -> dict[str, Any]:
        """Its part of a checkpoint's `Record`."""
        window = {"window_encoder": self.store.state_dict()} if self.store else {}
        return {"steps": self.max_iters, "history": self.history, "damaged": self.damaged, **window}

    def restore(self, record: Record) -> None:
        self.history = record.history
        self.damaged.update(record.damaged)
        if self.store:
            self.store.load_state_dict(record.window_encoder)

    def run(self) -> torch.nn.Module:
        self._first = self._iter
        self.micro_batches.start()
        with ExitStack() as self._cleanup:
            return super().run()

    def run_epoch(self) -> None:
        if self._stream is None:
            self._open_stream()  # until now a signal could simply end the process
            self._cleanup.enter_context(self.stop.listening())
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        first = self._epoch * len(self.dataloader)
        while self._iter < min(first + len(self.dataloader), self.max_iters):
            self._run_step(self._iter - first)
            if self.sync.signal_number:
                self.runner.save_step(self._iter)
                self.runner.call_hook("after_interrupt")  # for what can be lost to a kill
                raise Interrupted(self.sync.signal_number)
            if self.stop_training:
                break
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1

    def _open_stream(self) -> None:
        """A resumed run first stores again what its window has loaded so far."""
        first, last, loaded = self._iter, self.max_iters, 0
        if self.store and self._iter < last:
            window, turn, position, length = (windows := self.store.windows).place(self._iter)
            first, last = window * windows.length, windows.loading_steps
            loaded = length if turn else position
        self._stream = self._cleanup.enter_context(closing(self.dataloader.stream(first, last)))
        quiet = not loaded or self.runner.rank > 0
        for position in Progress(range(loaded), desc="Refilling the store, step", disable=quiet):
            self._fill(cast(RollingStore, self.store), position, next(self._stream))

    def _fill(self, store: RollingStore, position: int, batch: Batch) -> None:
        self.synchronise()
        started = time.perf_counter()
        store.add(position, batch)
        self.synchronise()
        self._fill_seconds = time.perf_counter() - started

    def _next_batch(self) -> Batch:
        if not self.store:
            return self._load()
        _, turn, position, _ = self.store.windows.place(self._iter)
        damaged = {}
        if turn == position == 0:
            self.store.begin_window()
        if turn == 0:
            damaged = (batch := self._load())["damaged"]
            self._fill(self.store, position, batch)
            self._seconds["step"] -= self._fill_seconds
        # The reported speed spreads the frozen passes over the steps that they serve.
        self._seconds["step"] += self._fill_seconds / self.store.windows.times_seen
        return self.store.batch(self._iter) | {"damaged": damaged}

    def _load(self) -> Batch:
        started = time.perf_counter()
        try:
            batch = next(self._stream)
        except UserError:  # the images have gone, or a worker has
            if self._iter > self._first:
                self.runner.save_alone(self._iter)
            raise
        self._seconds["data"] += time.perf_counter() - started
        return batch

    def _run_step(self, index: int) -> None:
        runner, started = self.runner, time.perf_counter()
        batch = self._next_batch()
        damaged = batch["damaged"]
        torch.manual_seed(seed := derive_seed(self.seed, runner.rank, self._iter))
        runner.call_hook("before_train_iter", batch_idx=index, data_batch=batch)
        losses = self.micro_batches.train_on(batch, seed)
        self._losses.append(torch.stack(list(losses.values())))
        done = self._iter + 1
        due = done % self.log_interval == 0 or done in (self._first + 1, self.max_iters)
        self.means = None
        if due:
            self.user_scalars = self._read_user_scalars()
            measured = self._close_interval(list(losses), started) | self._balance(batch)
            self.means = self.user_scalars | measured
            self.record(done, self.means)
        else:
            self._seconds["step"] += time.perf_counter() - started
        self.sync.exchange(self.stop.signal_number, damaged, last=done == self.max_iters)
        runner.call_hook("after_train_iter", batch_idx=index, data_batch=batch, outputs=losses)
        self._iter = done

    def _start_interval(self) -> None:
        self._losses: list[Tensor] = []
        self._seconds: dict[str, float] = defaultdict(float)

    def _close_interval(self, names: list[str], step_started: float) -> dict[str, float]:
        """Means over the steps since the last call, and over the ranks."""
        losses, wrapper = torch.stack(self._losses).mean(0), self.runner.optim_wrapper
        all_reduce(losses, "mean")
        means = dict(zip(names, losses.tolist(), strict=True))
        self.runner.check_finite(means["loss"])
        seconds = self._seconds["step"] + time.perf_counter() - step_started
        waits = self.ranks.gather(self._seconds["data"] / seconds)
        self.slowest_rank = waits.index(max(waits))
        if hasattr(wrapper, "grad_norm"):
            means["grad_norm"] = float(wrapper.grad_norm)
        means |= {
            "lr": wrapper.param_groups[-1]["lr"],  # with several groups, mmengine's base one
            "time": seconds / len(self._losses),
            "images_per_second": len(self._losses) * self.sampler.step_size / seconds,
            "data_wait": max(waits),
        }
        self._start_interval()
        return means

    def _read_user_scalars(self) -> dict[str, float]:
        """The latest value of each scalar that a user's part or hook put in the message hub."""
        found = {}
        for key, history in self.runner.message_hub.log_scalars.items():
            name = key.removeprefix("train/")
            if not re.fullmatch(STOCK_SCALARS, name):
                found[name] = float(history.current())
        return found

    def _balance(self, batch: Batch) -> dict[str, float]:
        """Alpha, and each term's share of the encoder's gradient on the batch's first images."""
        model, rows = self.runner.bare_model, rows_in(batch)
        shares = torch.ones(1, device=model.device)
        if len(model.terms) > 1:
            images = min(rows, self.micro_batches.size, max(2, min(rows // 8, MOST_SHARE_IMAGES)))
            with self.runner.optim_wrapper.optim_context(model):
                shares = gradient_shares(model, split(batch, math.ceil(rows / images))[0])
            all_reduce(shares, "mean")
        names = (f"gradient_share_{term.name}" for term in model.terms)
        return {"alpha": model.target_alpha, **dict(zip(names, shares.tolist(), strict=True))}

    def record(self, step: int, values: dict[str, float]) -> None:
        """Keeps measurements for the report, and sends them to the visualiser's back ends."""
        self.history.append({"stage": self.runner.bare_model.stage, "step": step, **values})
        self.runner.visualizer.add_scalars(dict(values), step=step)
