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
from cmtmae_mm.models import CMTMAE

SAMPLE_CROPS = 64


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
        return model.data_preprocessor(batches[draws])["inputs"]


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
