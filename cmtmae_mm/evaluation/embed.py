"""Streams a folder's features into an .npz file, standardised if that is asked for."""

import copy
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.channels import FEWEST_IMAGES, describe_imbalance, equalising, fold_into
from cmtmae_mm.evaluation.features import Features, collect, stream_features
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.console import warn

STANDARDISING_IMAGES = 1000


class WrittenFeatures(NamedTuple):
    shape: tuple[int, ...]
    seen: float  # the mean share of an image that the encoder saw


def write_features(
    batches: Iterable[Features], root: Path, output: Path, **facts: Any
) -> WrittenFeatures:
    """Writes the arrays `features` and `paths`, and `facts`, with one batch in memory at a time."""
    paths: list[str] = []
    total_seen = 0.0
    # Damaged files leave the length unknown until the end, so the rows wait in a nameless file.
    with TemporaryFile(dir=output.parent) as rows:
        for batch in batches:
            if not paths:
                warn_if_imbalanced(batch.values)
                row_shape = batch.values.shape[1:]
            paths += [str(root / name) for name in batch.names]
            total_seen += sum(batch.seen)
            rows.write(batch.values.float().cpu().numpy().tobytes())
        rows.flush()
        features = np.memmap(rows, np.float32, "r", shape=(len(paths), *row_shape))
        with output.open("wb") as file:
            np.savez(file, features=features, paths=np.array(paths), **facts)
    return WrittenFeatures(shape=features.shape, seen=total_seen / len(paths))


def warn_if_imbalanced(features: Tensor) -> None:
    is_pooled = features.ndim == 2
    imbalance = describe_imbalance(features) if is_pooled else None
    if imbalance:
        warn(f"{imbalance}, and would decide their distances. --standardise FOLDER evens them out.")


def standardised_on(encoder: Encoder, files: ImageFiles, pool: str) -> Encoder:
    """Returns a copy of the encoder under which these images' features have equal channels."""
    if pool == "patches":
        pool = "mean"
    features = collect(stream_features(encoder, files.spread(STANDARDISING_IMAGES), pool)).values
    if len(features) < FEWEST_IMAGES:
        raise UserError(
            f"Standardising needs {FEWEST_IMAGES} images or more, and has {len(features)}.\n"
            "Give --standardise the whole collection that the features will be compared with."
        )
    scale, shift = equalising(features)
    standardised = copy.deepcopy(encoder)
    fold_into(standardised.backbone.ln1, scale, shift)
    return standardised
