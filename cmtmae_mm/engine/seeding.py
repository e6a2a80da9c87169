"""Makes each step of a stock training loop a function of the seed, the rank and its number.

mmengine seeds a loader's workers alike in every epoch, and by default the model alike on every
rank. It also saves no generator's state, so a resumed run would repeat the first draws.
"""

from collections.abc import Iterator
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner
from torch.utils.data import DataLoader

from cmtmae_mm.compat.iter_loop import QuickResumeLoop
from cmtmae_mm.data.sampler import derive_seed, seed_transforms

# These keep a step's two streams of draws apart.
LOADER_STREAM = 1
MODEL_STREAM = 2


class SeedStepsHook(Hook):
    """Seeds the draws of hooks and of the model, such as mixup and drop path."""

    priority = "HIGHEST"
    seeds_steps = True

    def before_train_epoch(self, runner: Runner) -> None:
        _seed_every_device(runner.seed, runner.rank, runner.epoch)
        batches = runner.train_dataloader.batch_sampler
        # mmengine's iteration-based loop loads all earlier batches again, which counts them.
        skips_earlier_batches = isinstance(runner.train_loop, EpochBasedTrainLoop | QuickResumeLoop)
        if runner.iter and skips_earlier_batches and isinstance(batches, _SeededBatchSampler):
            batches.next_number = runner.iter

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self.seeds_steps:
            _seed_every_device(runner.seed, runner.rank, runner.iter, MODEL_STREAM)

    def seed_only_epochs(self, loader: DataLoader) -> None:
        """Lets the draws run on through an epoch, which suffices only without loader workers."""
        self.seeds_steps = False
        vars(loader.dataset).pop("__getitems__", None)


def _seed_every_device(*parts: int) -> None:
    seed_transforms(*parts)
    if torch.cuda.is_available():
        torch.cuda.manual_seed(derive_seed(*parts))


def seed_each_batch(loader: DataLoader, seed: int, rank: int) -> None:
    """Seeds the pipeline's draws. It changes the loader in place, as stock hooks reach into it."""
    if loader.batch_sampler is None:
        return  # the data set makes its own batches
    vars(loader)["batch_sampler"] = _SeededBatchSampler(loader.batch_sampler, seed, rank)
    vars(loader.dataset)["__getitems__"] = _LoadSeeded(loader.dataset)


class _SeededIndices(list[int]):
    """The indices of a batch's samples, which carry its seed to whichever worker loads them."""

    seed: int


class _SeededBatchSampler:
    """Stands in for a batch sampler, and gives each of its batches the next seed."""

    def __init__(self, batches: Any, seed: int, rank: int) -> None:
        self.batches = batches
        self.seed = seed
        self.rank = rank
        self.next_number = 0

    def __iter__(self) -> Iterator[_SeededIndices]:
        for indices in self.batches:
            seeded = _SeededIndices(indices)
            seeded.seed = derive_seed(self.seed, self.rank, self.next_number, LOADER_STREAM)
            self.next_number += 1
            yield seeded

    def __len__(self) -> int:
        return len(self.batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "batches"), name)


class _LoadSeeded:
    """A data set's `__getitems__`, through which torch loads a whole batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.load_together = getattr(dataset, "__getitems__", None)

    def __call__(self, indices: list[int]) -> list:
        if isinstance(indices, _SeededIndices):
            seed_transforms(indices.seed)
        if self.load_together:
            return self.load_together(indices)
        return [self.dataset[index] for index in indices]
