"""Centre crops, for the measurements during training."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.decode import Source
from cmtmae_mm.data.fits import fit_image, fitted_batches
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.weights.spec import Reading


class Batch(NamedTuple):
    names: list[str]
    images: Tensor  # uint8 (B, 3, height, width)


def centre_crop(source: Source, size: tuple[int, int]) -> Tensor:
    return fit_image(source, size, Reading(fit="crop")).tiles[0]


def centred_batches(
    files: ImageFiles, size: tuple[int, int], batch_size: int = 64
) -> Iterator[Batch]:
    for batch in fitted_batches(files, size, replace(files.reading, fit="crop"), batch_size):
        yield Batch(list(batch), torch.cat([fitted.tiles for fitted in batch.values()]))
