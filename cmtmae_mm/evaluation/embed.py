"""Streams a folder's features into an .npz file, standardised if that is asked for."""

import copy
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from torch import Tensor

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.channels import FEWEST_IMAGES, equalising, fold_into, imbalance
from cmtmae_mm.evaluation.features import Features, collect, stream_features
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.console import warn

STANDARDISING_IMAGES = 1000


def write_features(
    batches: Iterable[Features], root: Path, output: Path, **facts: Any
) -> tuple[tuple, float]:
    """As `features`, `paths` and `facts`, a batch at a time. Returns the shape and share seen."""
    paths: list[str] = []
    seen = 0.0
    # Damaged files leave the length unknown until the end, so the rows wait in a nameless file.
    with TemporaryFile(dir=output.parent) as rows:
        for batch in batches:
            if not paths:
                warn_if_imbalanced(batch.values)
            paths += (str(root / name) for name in batch.names)
            seen += sum(batch.seen)
            rows.write(batch.values.float().cpu().numpy().tobytes())
        rows.flush()
        features = np.memmap(rows, np.float32, "r", shape=(len(paths), *batch.values.shape[1:]))
        with output.open("wb") as file:
            np.savez(file, features=features, paths=np.array(paths), **facts)
    return features.shape, seen / len(paths)


def standardised_on(encoder: Encoder, files: ImageFiles, pool: str) -> Encoder:
    """A copy of the encoder under which these images' features have equal channels."""
    sample, pool = files.spread(STANDARDISING_IMAGES), "mean" if pool == "patches" else pool
    features = collect(stream_features(encoder, sample, pool)).values
    if len(features) < FEWEST_IMAGES:
        raise UserError(
            f"Standardising needs {FEWEST_IMAGES} images or more, and has {len(features)}.\n"
            "Give --standardise the whole collection that the features will be compared with."
        )
    fold_into((encoder := copy.deepcopy(encoder)).backbone.ln1, *equalising(features))
    return encoder


def warn_if_imbalanced(features: Tensor) -> None:
    if features.ndim == 2 and (fact := imbalance(features)):
        warn(f"{fact}, and would decide their distances. --standardise FOLDER evens them out.")
