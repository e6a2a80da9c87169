"""A teacher's outputs for fixed crops, on disk."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.weights.atomic import atomic_write

CHUNK = 256


class TeacherStore:
    """Rows of attention (fp32) and features (fp16), in atomic files of `CHUNK` rows."""

    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.rows = folder, rows

    def missing(self) -> list[range]:
        chunks = (range(row, min(row + CHUNK, self.rows)) for row in range(0, self.rows, CHUNK))
        return [chunk for chunk in chunks if not self._file(chunk.start).exists()]

    def write(self, chunk: range, attention: Tensor, features: Tensor) -> None:
        parts = attention.float().cpu().numpy(), features.half().cpu().numpy()
        layout = [(f"f{i}", part.dtype, part.shape[1:]) for i, part in enumerate(parts)]
        with atomic_write(self._file(chunk.start)) as partial, partial.open("wb") as file:
            np.save(file, np.rec.fromarrays(parts, dtype=layout))

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        """Attention (B, H, N) and features (B, 1 + N, D)."""
        records = [_mapped(self._file(row))[row % CHUNK] for row in rows]
        return [torch.from_numpy(np.stack([record[i] for record in records])) for i in range(2)]

    def _file(self, row: int) -> Path:
        return self.folder / f"{row // CHUNK:06}.npy"


@lru_cache(maxsize=512)
def _mapped(file: Path) -> np.ndarray:
    return np.load(file, mmap_mode="r")
