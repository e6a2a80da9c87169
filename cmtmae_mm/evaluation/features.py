"""The one loop from images to features."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.fits import FittedBatch, fitted_batches
from cmtmae_mm.data.in_memory import InMemory
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.console import Progress, warn
from cmtmae_mm.runtime.kernels import mkl_is_slow
from cmtmae_mm.weights.spec import Variant

POOLS = ("mean", "cls", "patches")
BATCH = 64
PATCHES_IN_CACHE = 2048  # oneDNN's linear layers are fastest on about this many at once
MOSTLY_CUT = 0.38  # the centre crop keeps this share of a 2:1 image


class Features(NamedTuple):
    names: list[str]
    values: Tensor
    seen: list[float]  # the share of each image


def pool_tokens(tokens: Tensor, pool: str, variant: Variant) -> Tensor:
    check_choice("pool", pool, POOLS)
    if pool == "cls":
        if not variant.class_token:
            raise UserError("This encoder has no class token. Use --pool mean.")
        return tokens[:, 0]
    patches = tokens[:, variant.prefix_tokens :]
    return patches.mean(1) if pool == "mean" else patches


@torch.no_grad()
def features_by(
    network: Callable[[Tensor], Tensor], batches: Iterable[FittedBatch]
) -> Iterator[Features]:
    """`network` takes uint8 images. An image's tiles are averaged."""
    for names, tiles, counts, seen in batches:
        values = torch.cat([network(part) for part in tiles.split(BATCH)])
        yield Features(names, torch.stack([own.mean(0) for own in values.split(counts)]), seen)


def features_of(
    network: Callable[[Tensor], Tensor],
    files: ImageFiles | InMemory,
    size: tuple[int, int],
    label: str,
) -> Iterator[Features]:
    """As `features_by`, from the files and with a progress bar."""
    with Progress(desc=label, total=len(files)) as progress:
        for batch in features_by(network, fitted_batches(files, size, BATCH)):
            yield batch
            progress.update(len(batch.names))


def stream_features(
    encoder: Encoder, files: ImageFiles | InMemory, pool: str = "mean", label: str = "Features"
) -> Iterator[Features]:
    """Batch by batch, at the encoder's own size. `files.reading` wins over the encoder's."""

    device, variant = encoder.normalise.mean.device, encoder.spec.variant
    at_once = math.ceil(PATCHES_IN_CACHE / math.prod(encoder.spec.grid))

    def network(images: Tensor) -> Tensor:
        inputs = encoder.normalise(images.to(device))
        parts = inputs.split(at_once) if inputs.is_cpu and mkl_is_slow() else [inputs]
        return torch.cat([pool_tokens(encoder(part), pool, variant) for part in parts])

    if isinstance(files, ImageFiles):
        files = files.read_with(encoder.spec.reading.overridden(files.reading))
    cut = 0
    for batch in features_of(network, files, encoder.spec.image_size, label):
        yield batch
        cut += sum(share < MOSTLY_CUT for share in batch.seen)
    if cut:
        warn(
            f"The centre crop leaves out most of {cut:,} of the {len(files):,} images. "
            "--fit tiles or --fit whole sees all of them."
        )


def collect(batches: Iterable[Features]) -> Features:
    names, values, seen = zip(*batches, strict=True)
    return Features(list(chain(*names)), torch.cat(values), list(chain(*seen)))
