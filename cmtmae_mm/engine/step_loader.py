"""`train_dataloader` for `PretrainLoop`: one batch for each optimiser step."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.registry import FUNCTIONS
from mmpretrain.registry import DATA_SAMPLERS, DATASETS
from torch.utils.data import DataLoader

from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.data.reduced import REDUCED_FOLDER
from cmtmae_mm.data.sampler import Draw, StepSampler, StockOrder
from cmtmae_mm.data.stock import StockBatches
from cmtmae_mm.engine.batches import Batch, join
from cmtmae_mm.engine.step_runner import StepRunner
from cmtmae_mm.errors import UserError, check_keys
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.runtime.signals import ignore_in_worker
from cmtmae_mm.runtime.workers import (
    BATCH_TIMEOUT,
    explaining_workers,
    loader_workers,
    workers_that_fit,
)

STEP_OPTIONS = ("dataset", "batch_size", "sampler", "drop_last", "collate_fn", "persistent_workers")
TORCH_OPTIONS = (
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "multiprocessing_context",
    "pin_memory_device",
)


class StepLoader:
    """Streams the batches of any stretch of steps, from `ImageCrops` or a stock data set.

    Its length is an epoch's, as schedulers and hooks expect.
    """

    def __init__(self, config: dict, epochs: float, seed: int, runner: StepRunner) -> None:
        check_keys("train_dataloader", config, (*STEP_OPTIONS, *TORCH_OPTIONS))
        self.batch_size = config["batch_size"]
        self.dataset = _build_dataset(config["dataset"], seed)
        self.is_stock = not isinstance(self.dataset, ImageCrops)
        self.sampler = self._build_sampler(config, epochs, seed, runner)

        collate = config.get("collate_fn") or {"type": "default_collate"}
        self.batches: Any  # gives a micro-batch for a list of draws
        if self.is_stock:
            self.batches = StockBatches(self.dataset, _build_collate(collate), seed)
            self.files = self.batches.some_files()
        elif type_name(collate) == "default_collate":
            self.dataset.keep_copies_in(Path(runner.work_dir, REDUCED_FOLDER))
            self.batches = self.dataset
            self.files = self.dataset.files
        else:
            raise UserError(
                "ImageCrops stacks its own batches. Remove train_dataloader.collate_fn."
            )

        # Without this, workers start anew in each epoch and see what a hook did to the data set.
        self.persistent_workers = config.get("persistent_workers", not self.is_stock)
        batch_bytes = self.batch_size * self._sample_bytes(runner.bare_model)
        self.options = _torch_options(config, batch_bytes)
        self.num_workers = self.options["num_workers"]

    def _build_sampler(
        self, config: dict, epochs: float, seed: int, runner: StepRunner
    ) -> StepSampler:
        step_options: dict[str, Any] = {
            "images": len(self.dataset),
            "batch_size": self.batch_size,
            "epochs": epochs,
            "seed": seed,
            "accumulation": runner.accumulation,
            "rank": runner.rank,
            "world_size": runner.world_size,
        }
        stock = config.get("sampler")
        if stock is None:
            if not config.get("drop_last", True):
                raise UserError("drop_last=False needs train_dataloader.sampler=DefaultSampler.")
            return StepSampler(**step_options)

        if type_name(stock) == "InfiniteSampler":
            raise UserError(
                "InfiniteSampler has no epochs, which PretrainLoop counts. Use DefaultSampler."
            )
        if isinstance(stock, dict):
            stock = DATA_SAMPLERS.build(stock, default_args={"dataset": self.dataset, "seed": seed})
        order = StockOrder(**step_options, sampler=stock, drop_last=config.get("drop_last", False))
        if not order.steps_per_epoch:
            raise UserError(
                f"The {len(self.dataset)} training images do not fill one step of "
                f"{order.step_size}. Lower train_dataloader.batch_size, or unset drop_last."
            )
        if len(set(runner.ranks.gather(order.steps_per_epoch))) > 1:
            raise UserError(
                "The sampler gives the ranks epochs of unequal length. Set round_up=True, and "
                "give every node the same images."
            )
        return order

    def _sample_bytes(self, model: CMTMAE) -> int:
        """Returns the size of a crop in uint8, with any stored features of the teachers in fp16."""
        size = model.input_size if self.is_stock else self.dataset.size
        sample_bytes = model.backbone.in_channels * math.prod(size)
        if getattr(self.dataset, "crops_per_image", None):
            widths = sum(teacher.width for teacher in model.teachers.values())
            sample_bytes += 2 * math.prod(model.backbone.grid) * widths
        return sample_bytes

    @property
    def collate_fn(self) -> Callable:
        """A stock data set's collate function, under the name that torch's loader has for it."""
        return self.batches.collate

    def __len__(self) -> int:
        return self.sampler.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        """Yields the batches of the first epoch."""
        return self.stream(0, len(self))

    def stream(self, start: int, stop: int) -> Generator[Batch, None, None]:
        """Yields the batches of these steps. Close it to end the workers, which ignore SIGTERM."""
        while start < stop:
            next_epoch = (start // len(self) + 1) * len(self)
            end = stop if self.persistent_workers else min(stop, next_epoch)
            with self.loading(self.batches, self.sampler.between(start, end)) as next_part:
                for _ in range(start, end):
                    yield join([next_part() for _ in range(self.sampler.accumulation)])
            start = end

    @contextmanager
    def loading(self, source: Any, draws: Iterable[list[Draw]]) -> Iterator[Callable[[], Batch]]:
        """Gives a function that takes the next batch from the workers, which end with the block."""
        options = {"sampler": draws, "worker_init_fn": ignore_in_worker, **self.options}
        batches: Any = iter(DataLoader(source, batch_size=None, **options))

        def next_batch() -> Batch:
            with explaining_workers():
                return next(batches)

        try:
            yield next_batch
        except UserError as error:  # a worker's comes wrapped in its traceback
            raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None
        finally:
            if self.options["num_workers"]:
                batches._shutdown_workers()
                for worker in batches._workers:
                    worker.kill()  # one that is stuck would keep the process from ending

    def summary(self) -> str:
        if self.is_stock:
            return f"{len(self.dataset):,} images of a {type(self.dataset).__name__}"
        return self.files.summary()

    def fingerprint(self) -> str:
        """Returns a text that changes with the images. Checkpoints store it."""
        if self.is_stock:
            some_files = self.files.fingerprint() if self.files else None
            return f"{len(self.dataset)} samples, with {some_files}"
        return self.files.fingerprint()


def _build_dataset(dataset: Any, seed: int) -> Any:
    if isinstance(dataset, dict):
        default_args = {"seed": seed} if type_name(dataset) == "ImageCrops" else {}
        dataset = DATASETS.build(dataset, default_args=default_args)
    if not len(dataset):
        raise UserError("The training set is empty. Check its data_root and ann_file.")
    return dataset


def _build_collate(collate: Any) -> Callable:
    if not isinstance(collate, dict):
        return collate
    kind = collate["type"]
    function = FUNCTIONS.get(kind) if isinstance(kind, str) else kind
    if function is None:
        raise UserError(f"train_dataloader.collate_fn is {kind}, which is not registered.")
    options = {key: value for key, value in collate.items() if key not in ("type", "_scope_")}
    return partial(function, **options)


def _torch_options(config: dict, batch_bytes: int) -> dict[str, Any]:
    """Returns `DataLoader`'s options, with no more workers than the shared memory can serve."""
    options = {key: config[key] for key in TORCH_OPTIONS if config.get(key) is not None}
    options["pin_memory"] = config.get("pin_memory", True) and torch.cuda.is_available()
    wanted = options.get("num_workers", loader_workers())
    workers = workers_that_fit(wanted, batch_bytes, options.get("prefetch_factor", 2))
    options["num_workers"] = workers
    if workers:
        options.setdefault("timeout", BATCH_TIMEOUT)
    elif wanted:  # torch refuses these without workers
        for key in ("prefetch_factor", "timeout", "multiprocessing_context"):
            options.pop(key, None)
    return options
