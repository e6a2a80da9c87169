"""Streams a folder's features into an .npz file."""

import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from cmtmae_mm.data.sources.folders import ImageFiles
from cmtmae_mm.evaluation.features import stream_features
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.weights.atomic import atomic_write


def embed(encoder: Encoder, files: ImageFiles, output: Path, pool: str) -> tuple[int, ...]:
    """Writes `features` and `paths`, holding one batch of features at a time. Returns the shape."""
    paths: list[str] = []
    # An array's header needs its length, which damaged files leave unknown until the end.
    with atomic_write(output) as partial, tempfile.TemporaryFile(dir=output.parent) as rows:
        for names, values in stream_features(encoder, files, pool):
            paths += (str(files.root / name) for name in names)
            rows.write(values.cpu().numpy().astype("<f4").tobytes())
        shape = (len(paths), *values.shape[1:])
        rows.seek(0)
        with zipfile.ZipFile(partial, "w") as archive:
            with archive.open("features.npy", "w", force_zip64=True) as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                shutil.copyfileobj(rows, file)
            with archive.open("paths.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.array(paths))
    return shape
