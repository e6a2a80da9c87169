"""The crops from which a run measures its start: the teachers' centres, and a whitening."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.stock import StockBatches
from cmtmae_mm.engine.batches import Batch, join
from cmtmae_mm.engine.step_loader import StepLoader
from cmtmae_mm.models import CMTMAE

SAMPLE_CROPS = 64
CROPS_PER_PART = 8  # the workers' shared memory may hold no more than a small batch


def sample_inputs(model: CMTMAE, loader: Any) -> Tensor:
    """Returns normalised training crops of evenly spaced images, from our loader or a stock one.

    They depend on the data set alone, so every stage, seed, batch size and rank gets the same.
    """
    batches: Any
    if isinstance(loader.dataset, ImageCrops):
        batches = copy.copy(loader.dataset)
        batches.seed = 0
        batches.stores = {}
    else:
        batches = StockBatches(loader.dataset, loader.collate_fn, seed=0)
    images = len(loader.dataset)
    draws = [Draw(visit * images // SAMPLE_CROPS, visit) for visit in range(SAMPLE_CROPS)]
    with _generators_restored():
        is_ours = isinstance(loader, StepLoader)
        batch = _load_in_workers(batches, draws, loader) if is_ours else batches[draws]
        return model.data_preprocessor(batch)["inputs"]


def _load_in_workers(batches: Any, draws: list[Draw], loader: StepLoader) -> Batch:
    """Loads the crops in the loader's workers, where a crash or a stall ends in a message."""
    starts = range(0, len(draws), CROPS_PER_PART)
    parts = [draws[start : start + CROPS_PER_PART] for start in starts]
    with loader.loading(batches, parts) as next_part:
        return join([next_part() for _ in parts])


@contextmanager
def _generators_restored() -> Iterator[None]:
    """A stock pipeline is seeded through the global generators, which a stock loop goes on with."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
