"""Streams a folder's features into an .npz file, standardised if that is asked for."""

import copy
import shutil
import zipfile
from pathlib import Path

import numpy as np
from torch import Tensor

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.channels import FEWEST_IMAGES, equalising, fold_into, imbalance
from cmtmae_mm.evaluation.features import collect, stream_features
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.atomic import atomic_write

HEADROOM = 4096  # more than the archive's and the array's headers take
STANDARDISING_IMAGES = 1000


def embed(encoder: Encoder, files: ImageFiles, output: Path, pool: str) -> tuple[int, ...]:
    """Writes `features` and `paths`, holding one batch of features at a time. Returns the shape."""
    paths: list[str] = []
    # An array's header needs its length, which damaged files leave unknown until the end. So the
    # rows are written first, further on in the same file, and then moved down into the archive.
    with atomic_write(output) as partial, partial.open("wb") as file:
        file.seek(HEADROOM)
        for names, values in stream_features(encoder, files, pool):
            if not paths:
                warn_if_imbalanced(values)
            paths += (str(files.root / name) for name in names)
            file.write(values.cpu().numpy().astype("<f4").tobytes())
        shape = (len(paths), *values.shape[1:])
        file.seek(0)
        with zipfile.ZipFile(file, "w") as archive, partial.open("rb") as rows:
            with archive.open("features.npy", "w", force_zip64=True) as entry:
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(entry, header)
                rows.seek(HEADROOM)
                shutil.copyfileobj(rows, entry)
            with archive.open("paths.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.array(paths))
        file.truncate()
    return shape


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
