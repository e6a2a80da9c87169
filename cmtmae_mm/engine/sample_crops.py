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
from cmtmae_mm.models import CMTMAE

SAMPLE_CROPS = 64
CROPS_A_PART = 8  # the workers' shared memory may hold no more than a small batch


def sample_inputs(model: CMTMAE, loader: Any) -> Tensor:
    """Normalised training crops of evenly spaced images, from our loader or a stock one.

    They depend on the data set alone, so every stage, seed, batch size and rank gets the same.
    """
    if isinstance(loader.dataset, ImageCrops):
        batches: Any = copy.copy(loader.dataset)
        batches.seed, batches.stores = 0, {}
    else:
        batches = StockBatches(loader.dataset, loader.collate_fn, seed=0)
    images = len(loader.dataset)
    draws = [Draw(visit * images // SAMPLE_CROPS, visit) for visit in range(SAMPLE_CROPS)]
    with _generators_restored():
        return model.data_preprocessor(_load(batches, draws, loader))["inputs"]


def _load(batches: Any, draws: list[Draw], loader: Any) -> Batch:
    """Our loader has its workers do it, so that a crash or a stall ends in a message."""
    if not hasattr(loader, "loading"):
        return batches[draws]
    parts = [draws[first : first + CROPS_A_PART] for first in range(0, len(draws), CROPS_A_PART)]
    with loader.loading(batches, parts) as next_part:
        return join([next_part() for _ in parts])


@contextmanager
def _generators_restored() -> Iterator[None]:
    """A stock pipeline is seeded through the global generators, which a stock loop goes on with."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
