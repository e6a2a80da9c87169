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
from cmtmae_mm.engine.pretrain_runner import PretrainRunner
from cmtmae_mm.errors import UserError, check_keys
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.runtime.signals import ignore_in_worker
from cmtmae_mm.runtime.workers import PATIENCE, explaining_workers, loader_workers, workers_that_fit

OWN_OPTIONS = ("dataset", "batch_size", "sampler", "drop_last", "collate_fn", "persistent_workers")
TORCH_OPTIONS = (
    *("num_workers", "pin_memory", "prefetch_factor", "timeout"),
    *("multiprocessing_context", "pin_memory_device"),
)


class StepLoader:
    """Its length is an epoch's, as schedulers and hooks expect."""

    def __init__(self, config: dict, epochs: float, seed: int, runner: PretrainRunner) -> None:
        check_keys("train_dataloader", config, (*OWN_OPTIONS, *TORCH_OPTIONS))
        self.batch_size, self.dataset = config["batch_size"], config["dataset"]
        if isinstance(self.dataset, dict):
            is_ours = type_name(self.dataset) == "ImageCrops"
            self.dataset = DATASETS.build(
                self.dataset, default_args={"seed": seed} if is_ours else {}
            )
        if not len(self.dataset):
            raise UserError("The training set is empty. Check its data_root and ann_file.")
        if isinstance(self.dataset, ImageCrops):
            self.dataset.keep_copies_in(Path(runner.work_dir, REDUCED_FOLDER))
        self.sampler = self._build_sampler(config, epochs, seed, runner)
        self.batches = self._batch_source(config.get("collate_fn"), seed)
        self.files = getattr(self.batches, "files", None) or self.batches.some_files()
        # Without this, workers start anew in each epoch and see what a hook did to the data set.
        self.persistent_workers = config.get("persistent_workers", self.batches is self.dataset)
        self.options = {key: config[key] for key in TORCH_OPTIONS if config.get(key) is not None}
        self._count_workers(runner.bare_model)
        self.options["pin_memory"] = config.get("pin_memory", True) and torch.cuda.is_available()

    def _count_workers(self, model: CMTMAE) -> None:
        """By the cores, unless the config says, and by the shared memory."""
        size = self.dataset.size if self.batches is self.dataset else model.input_size
        options, image_bytes = self.options, model.backbone.in_channels * math.prod(size)
        if getattr(self.dataset, "crops_per_image", None):
            widths = sum(teacher.width for teacher in model.teachers.values())
            image_bytes += 2 * math.prod(model.backbone.grid) * widths
        wanted, prefetch = (
            options.get("num_workers", loader_workers()),
            options.get("prefetch_factor", 2),
        )
        self.num_workers = workers_that_fit(wanted, self.batch_size * image_bytes, prefetch)
        options["num_workers"] = self.num_workers
        if self.num_workers:
            options.setdefault("timeout", PATIENCE)
        elif wanted:
            for key in ("prefetch_factor", "timeout", "multiprocessing_context"):
                options.pop(key, None)

    def _build_sampler(
        self, config: dict, epochs: float, seed: int, runner: PretrainRunner
    ) -> StepSampler:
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
                "The sampler gives the ranks epochs of unequal length. Set round_up=True, and "
                "give every node the same images."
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

    @property
    def collate_fn(self) -> Callable:
        """A stock data set's, under the name that torch's loader has for it."""
        return self.batches.collate

    def __len__(self) -> int:
        return self.sampler.steps_per_epoch

    def __iter__(self) -> Iterator[dict]:
        """The first epoch."""
        return self.stream(0, len(self))

    def stream(self, start: int, stop: int) -> Generator[Batch, None, None]:
        """Close it to end the workers, which ignore the SIGTERM that Python would send."""
        while start < stop:
            end = (
                stop if self.persistent_workers else min(stop, (start // len(self) + 1) * len(self))
            )
            with self.loading(self.batches, self.sampler.between(start, end)) as next_part:
                for _ in range(start, end):
                    yield join([next_part() for _ in range(self.sampler.accumulation)])
            start = end

    @contextmanager
    def loading(self, source: Any, draws: Iterable[list[Draw]]) -> Iterator[Callable[[], Batch]]:
        """Gives a function that takes the next batch from the workers, which end with the block."""
        options = {"sampler": draws, "worker_init_fn": ignore_in_worker, **self.options}
        batches: Any = iter(DataLoader(source, None, **options))

        def next_batch() -> Batch:
            with explaining_workers():
                return next(batches)

        try:
            yield next_batch
        except UserError as error:  # a worker's comes wrapped in its traceback
            raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None
        finally:
            getattr(batches, "_shutdown_workers", lambda: None)()
            for worker in getattr(batches, "_workers", ()):
                worker.kill()  # one that is stuck would keep the process from ending

    def summary(self) -> str:
        if self.batches is self.dataset:
            return self.files.summary()
        return f"{len(self.dataset):,} images of a {type(self.dataset).__name__}"

    def fingerprint(self) -> str:
        if self.batches is self.dataset:
            return self.files.fingerprint()
        return f"{len(self.dataset)} samples, with {self.files and self.files.fingerprint()}"
