"""Centre crops, for the measurements during training."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.decode import Source
from cmtmae_mm.data.fits import fit_image, fitted_batches
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.runtime.workers import loader_workers, workers_that_fit
from cmtmae_mm.weights.spec import Reading

BATCH_SIZE = 32


class Batch(NamedTuple):
    names: list[str]
    images: Tensor  # uint8 (B, 3, height, width)


def centre_crop(source: Source, size: tuple[int, int]) -> Tensor:
    return fit_image(source, size, Reading(fit="crop")).tiles[0]


def centred_batches(
    files: ImageFiles, size: tuple[int, int], batch_size: int = 64
) -> Iterator[Batch]:
    workers = min(loader_workers(), len(files) // batch_size)
    workers = workers_that_fit(workers, 3 * batch_size * size[0] * size[1])
    reading = replace(files.reading, fit="crop")
    for batch in fitted_batches(files, size, reading, batch_size, workers):
        yield Batch(list(batch), torch.cat([fitted.tiles for fitted in batch.values()]))


class CentreCrops:
    """Of some files. Each size and number is decoded once, and then kept in memory."""

    def __init__(self, files: ImageFiles) -> None:
        self.files = files
        self._kept: dict[tuple, list[Batch]] = {}

    def batches(self, limit: int, size: tuple[int, int]) -> list[Batch]:
        """At most `limit` of the images, evenly spaced."""
        if (key := (min(limit, len(self.files)), size)) not in self._kept:
            self._kept[key] = list(centred_batches(self.files.spread(limit), size, BATCH_SIZE))
        return self._kept[key]
