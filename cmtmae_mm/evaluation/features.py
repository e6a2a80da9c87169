"""The one loop from images to features."""

import math
from collections.abc import Callable, Iterable, Iterator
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
FEATURE_BATCH_SIZE = 64
PATCHES_IN_CACHE = 2048  # oneDNN's linear layers are fastest on about this many at once
MOSTLY_CUT = 0.38  # the centre crop keeps this share of a 2:1 image

FeatureNetwork = Callable[[Tensor], Tensor]  # from uint8 images to a feature for each


class Features(NamedTuple):
    """The features of some images, in the order of their names."""

    names: list[str]
    values: Tensor
    seen: list[float]  # the share of each image that the network saw


def stream_features(
    encoder: Encoder, files: ImageFiles | InMemory, pool: str = "mean", label: str = "Features"
) -> Iterator[Features]:
    """Yields an encoder's features batch by batch. `files.reading` wins over the encoder's."""
    spec = encoder.spec
    device = encoder.normalise.mean.device
    images_in_cache = math.ceil(PATCHES_IN_CACHE / math.prod(spec.grid))

    def network(images: Tensor) -> Tensor:
        inputs = encoder.normalise(images.to(device))
        chunks = inputs.split(images_in_cache) if inputs.is_cpu and mkl_is_slow() else [inputs]
        return torch.cat([_pooled(encoder(chunk), pool, spec.variant) for chunk in chunks])

    if isinstance(files, ImageFiles):
        files = files.read_with(spec.reading.overridden(files.reading))
    mostly_cut = 0
    for batch in features_of(network, files, spec.image_size, label):
        yield batch
        mostly_cut += sum(share < MOSTLY_CUT for share in batch.seen)
    if mostly_cut:
        warn(
            f"The centre crop leaves out most of {mostly_cut:,} of the {len(files):,} images. "
            "--fit tiles or --fit whole sees all of them."
        )


def _pooled(tokens: Tensor, pool: str, variant: Variant) -> Tensor:
    check_choice("pool", pool, POOLS)
    if pool == "cls":
        if not variant.class_token:
            raise UserError("This encoder has no class token. Use --pool mean.")
        return tokens[:, 0]
    patches = tokens[:, variant.prefix_tokens :]
    return patches.mean(1) if pool == "mean" else patches


def features_of(
    network: FeatureNetwork, files: ImageFiles | InMemory, size: tuple[int, int], label: str
) -> Iterator[Features]:
    """Yields any network's features of files fitted to `size`, under a progress bar's `label`."""
    with Progress(desc=label, total=len(files)) as progress:
        for batch in fitted_batches(files, size, FEATURE_BATCH_SIZE):
            features = features_of_batch(network, batch)
            yield features
            progress.update(len(features.names))


@torch.no_grad()
def features_of_batch(network: FeatureNetwork, batch: FittedBatch) -> Features:
    """Returns each image's feature, which is the mean of those of its tiles."""
    names, tiles, tile_counts, seen = batch
    tile_features = torch.cat([network(chunk) for chunk in tiles.split(FEATURE_BATCH_SIZE)])
    image_features = [of_image.mean(0) for of_image in tile_features.split(tile_counts)]
    return Features(names=names, values=torch.stack(image_features), seen=seen)


def collect(batches: Iterable[Features]) -> Features:
    """Joins batches of features into one."""
    batches = list(batches)
    return Features(
        names=[name for batch in batches for name in batch.names],
        values=torch.cat([batch.values for batch in batches]),
        seen=[share for batch in batches for share in batch.seen],
    )
