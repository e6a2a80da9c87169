"""`train_dataloader` for `PretrainLoop`: one batch for each optimiser step."""

from collections.abc import Generator, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from mmengine.registry import FUNCTIONS
from mmpretrain.registry import DATA_SAMPLERS, DATASETS
from torch import Tensor
from torch.utils.data import DataLoader

from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.data.sampler import StepSampler, StockOrder
from cmtmae_mm.data.stock import StockBatches
from cmtmae_mm.errors import UserError, check_keys
from cmtmae_mm.runtime.devices import loader_workers
from cmtmae_mm.runtime.signals import ignore_in_worker

OWN_OPTIONS = ("dataset", "batch_size", "sampler", "drop_last", "collate_fn", "persistent_workers")
TORCH_OPTIONS = (
    *("num_workers", "pin_memory", "prefetch_factor", "timeout"),
    *("multiprocessing_context", "pin_memory_device"),
)


class StepBatch(NamedTuple):
    """A step's micro-batches, joined into the one batch that hooks see and may change."""

    data: dict[str, Any]
    lengths: dict[str, list[int]]  # of each entry in each micro-batch

    @classmethod
    def join(cls, parts: list[dict]) -> "StepBatch":
        lengths = {key: [len(part[key]) for part in parts] for key in parts[0] if key != "damaged"}
        return cls({key: _join([part[key] for part in parts]) for key in parts[0]}, lengths)

    def split(self, count: int) -> list[dict]:
        if count == 1:
            return [self.data]
        parts = [dict(self.data) for _ in range(count)]
        for key in self.lengths.keys() & self.data.keys():
            edges = pairwise(accumulate(self.lengths[key], initial=0))
            for part, (first, last) in zip(parts, edges, strict=True):
                part[key] = self.data[key][first:last]
        return parts


def _join(values: list) -> Any:
    if len(values) == 1:
        return values[0]
    if isinstance(first := values[0], Tensor):
        joined = torch.cat(values)
        return joined.pin_memory() if first.is_pinned() else joined
    if isinstance(first, dict):
        return {key: item for value in values for key, item in value.items()}
    return [item for value in values for item in value]


class StepLoader:
    """Its length is an epoch's, as schedulers and hooks expect."""

    def __init__(self, config: dict, epochs: float, seed: int, runner: Any) -> None:
        check_keys("train_dataloader", config, (*OWN_OPTIONS, *TORCH_OPTIONS))
        self.batch_size, self.dataset = config["batch_size"], config["dataset"]
        if isinstance(self.dataset, dict):
            is_ours = type_name(self.dataset) == "ImageCrops"
            self.dataset = DATASETS.build(
                self.dataset, default_args={"seed": seed} if is_ours else {}
            )
        if not len(self.dataset):
            raise UserError("The training set is empty. Check its data_root and ann_file.")
        self.sampler = self._build_sampler(config, epochs, seed, runner)
        self.batches = self._batch_source(config.get("collate_fn"), seed)
        self.files = getattr(self.batches, "files", None) or self.batches.some_files()
        # Without this, workers start anew in each epoch and see what a hook did to the data set.
        self.persistent_workers = config.get("persistent_workers", self.batches is self.dataset)
        self.options = {key: config[key] for key in TORCH_OPTIONS if config.get(key) is not None}
        self.num_workers = self.options.setdefault("num_workers", loader_workers())
        self.options["pin_memory"] = config.get("pin_memory", True) and torch.cuda.is_available()

    def _build_sampler(self, config: dict, epochs: float, seed: int, runner: Any) -> StepSampler:
        split = runner.accumulation, runner.rank, runner.world_size
        own = len(self.dataset), self.batch_size, epochs, seed, *split
        if (stock := config.get("sampler")) is None:
            if not config.get("drop_last", True):
                raise UserError("drop_last=False needs train_dataloader.sampler=DefaultSampler.")
            return StepSampler(*own)
        if type_name(stock) == "InfiniteSampler":
            raise UserError(
                "InfiniteSampler has no epochs, which PretrainLoop counts. Use DefaultSampler."
            )
        if isinstance(stock, dict):
            stock = DATA_SAMPLERS.build(stock, default_args={"dataset": self.dataset, "seed": seed})
        order = StockOrder(*own, sampler=stock, drop_last=config.get("drop_last", False))
        if not order.steps_per_epoch:
            raise UserError(
                f"The {len(self.dataset)} training images do not fill one step of "
                f"{order.step_size}. Lower train_dataloader.batch_size, or unset drop_last."
            )
        if len(set(runner.ranks.gather(order.steps_per_epoch))) > 1:
            raise UserError(
                "The sampler gives the ranks epochs of unequal length. Set round_up=True."
            )
        return order

    def _batch_source(self, collate: Any, seed: int) -> Any:
        collate = collate or {"type": "default_collate"}
        if isinstance(self.dataset, ImageCrops):
            if type_name(collate) != "default_collate":
                raise UserError(
                    "ImageCrops stacks its own batches. Remove train_dataloader.collate_fn."
                )
            return self.dataset
        if isinstance(collate, dict):
            options = {key: value for key, value in collate.items() if key != "_scope_"}
            kind = options.pop("type")
            if (function := FUNCTIONS.get(kind) if isinstance(kind, str) else kind) is None:
                raise UserError(f"train_dataloader.collate_fn is {kind}, which is not registered.")
            collate = partial(function, **options)
        return StockBatches(self.dataset, collate, seed)

    def __len__(self) -> int:
        return self.sampler.steps_per_epoch

    def __iter__(self) -> Iterator[dict]:
        """The first epoch."""
        return (batch.data for batch in self.stream(0, len(self)))

    def stream(self, start: int, stop: int) -> Generator[StepBatch, None, None]:
        """Close it to end the workers, which ignore the SIGTERM that Python would send."""
        while start < stop:
            end = (
                stop if self.persistent_workers else min(stop, (start // len(self) + 1) * len(self))
            )
            draws = self.sampler.between(start, end)
            batches: Any = iter(
                DataLoader(
                    self.batches,
                    None,
                    sampler=draws,
                    worker_init_fn=ignore_in_worker,
                    **self.options,
                )
            )
            try:
                for _ in range(start, end):
                    yield StepBatch.join([next(batches) for _ in range(self.sampler.accumulation)])
            except UserError as error:  # a worker's comes wrapped in its traceback
                raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None
            finally:
                getattr(batches, "_shutdown_workers", lambda: None)()
            start = end

    def summary(self) -> str:
        if self.batches is self.dataset:
            return self.files.summary()
        return f"{len(self.dataset):,} images of a {type(self.dataset).__name__}"

    def fingerprint(self) -> str:
        if self.batches is self.dataset:
            return self.files.fingerprint()
        return f"{len(self.dataset)} samples, with {self.files and self.files.fingerprint()}"
