"""Features of a folder's images."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.fits import Fitted, fit_image, fitted_batches
from cmtmae_mm.data.in_memory import each_image
from cmtmae_mm.data.ranges import reading_for
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.runtime.progress import Progress
from cmtmae_mm.runtime.workers import loader_workers, workers_that_fit
from cmtmae_mm.weights.spec import Reading, Variant

POOLS = ("mean", "cls", "patches")
BATCH = 64
MOSTLY_CUT = 0.38  # the centre crop keeps this share of a 2:1 image


class Features(NamedTuple):
    names: list[str]
    values: Tensor


def pool_tokens(tokens: Tensor, pool: str, variant: Variant) -> Tensor:
    check_choice("pool", pool, POOLS)
    if pool == "cls":
        if not variant.class_token:
            raise UserError("This encoder has no class token. Use --pool mean.")
        return tokens[:, 0]
    patches = tokens[:, variant.prefix_tokens :]
    return patches.mean(1) if pool == "mean" else patches


def stream_features(encoder: Encoder, files: ImageFiles, pool: str = "mean") -> Iterator[Features]:
    """Batch by batch, at the encoder's own size. `files.reading` wins over the encoder's."""
    reading, size = encoder.spec.reading.overridden(files.reading), encoder.spec.image_size
    seen: list[float] = []
    workers = workers_that_fit(loader_workers(), 3 * BATCH * size[0] * size[1])
    with Progress(desc="Features", total=len(files)) as progress:
        for batch in fitted_batches(files, size, reading, BATCH, workers):
            yield Features(list(batch), _features(encoder, list(batch.values()), pool))
            seen += (fitted.seen for fitted in batch.values())
            progress.update(len(batch))
    files.seen = statistics.fmean(seen)
    _warn_if_cut(seen)


def features_of(encoder: Encoder, images: Any, pool: str, given: Reading) -> Tensor:
    """Of anything that `each_image` takes."""
    has_range = isinstance(encoder.spec.reading.overridden(given).range, tuple)
    sources = list(each_image(images, has_range))
    if not sources:
        raise UserError("There are no images to embed.")
    reading = reading_for(sources, encoder.spec.reading, given)[0]
    rows, seen = [], []
    for start in range(0, len(sources), BATCH):
        batch = sources[start : start + BATCH]
        fitted = [fit_image(source, encoder.spec.image_size, reading) for source in batch]
        rows.append(_features(encoder, fitted, pool))
        seen += [each.seen for each in fitted]
    _warn_if_cut(seen)
    return torch.cat(rows)


@torch.no_grad()
def _features(encoder: Encoder, images: list[Fitted], pool: str) -> Tensor:
    """An image's tiles are averaged."""
    parts = torch.cat([image.tiles for image in images]).split(BATCH)
    tokens = (encoder(encoder.normalise(part.to(encoder.normalise.mean.device))) for part in parts)
    values = torch.cat([pool_tokens(each, pool, encoder.spec.variant) for each in tokens])
    return torch.stack([own.mean(0) for own in values.split([len(i.tiles) for i in images])])


def _warn_if_cut(seen: list[float]) -> None:
    if cut := sum(share < MOSTLY_CUT for share in seen):
        warn(
            f"The centre crop leaves out most of {cut:,} of the {len(seen):,} images. "
            "--fit tiles or --fit whole sees all of them."
        )


def collect(batches: Iterator[Features]) -> Features:
    names, values = zip(*batches, strict=True)
    return Features([name for batch in names for name in batch], torch.cat(values))
