"""Features of a folder's images."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from cmtmae_mm.data.centred import centre_crop, centred_batches
from cmtmae_mm.data.in_memory import each_image
from cmtmae_mm.data.sources.folders import ImageFiles
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.devices import loader_workers
from cmtmae_mm.weights.spec import Variant

POOLS = ("mean", "cls", "patches")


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


@torch.no_grad()
def stream_features(encoder: Encoder, files: ImageFiles, pool: str = "mean") -> Iterator[Features]:
    """Batch by batch, from centre crops at the encoder's own size."""
    device = encoder.normalise.mean.device
    batches = centred_batches(files, encoder.spec.image_size, workers=loader_workers())
    with tqdm(total=len(files), unit="img", leave=False, disable=None) as bar:
        for names, images in batches:
            tokens = encoder(encoder.normalise(images.to(device)))
            yield Features(names, pool_tokens(tokens, pool, encoder.spec.variant).contiguous())
            bar.update(len(names))


@torch.no_grad()
def features_of(encoder: Encoder, images: Any, pool: str) -> Tensor:
    """Of anything that `each_image` takes."""
    crops, rows = (centre_crop(image, encoder.spec.image_size) for image in each_image(images)), []
    while batch := list(islice(crops, 64)):
        tokens = encoder(encoder.normalise(torch.stack(batch).to(encoder.normalise.mean.device)))
        rows.append(pool_tokens(tokens, pool, encoder.spec.variant).contiguous())
    if not rows:
        raise UserError("There are no images to embed.")
    return torch.cat(rows)


def collect(batches: Iterator[Features]) -> Features:
    names, values = zip(*batches, strict=True)
    return Features([name for batch in names for name in batch], torch.cat(values))
