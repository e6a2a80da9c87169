"""Streams a folder's features into an .npz file."""

import shutil
import zipfile
from pathlib import Path

import numpy as np

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.evaluation.features import stream_features
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.weights.atomic import atomic_write

HEADROOM = 4096  # more than the archive's and the array's headers take


def embed(encoder: Encoder, files: ImageFiles, output: Path, pool: str) -> tuple[int, ...]:
    """Writes `features` and `paths`, holding one batch of features at a time. Returns the shape."""
    paths: list[str] = []
    # An array's header needs its length, which damaged files leave unknown until the end. So the
    # rows are written first, further on in the same file, and then moved down into the archive.
    with atomic_write(output) as partial, partial.open("wb") as file:
        file.seek(HEADROOM)
        for names, values in stream_features(encoder, files, pool):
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
