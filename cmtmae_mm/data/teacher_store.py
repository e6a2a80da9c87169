"""A teacher's outputs for fixed crops, on disk."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.runtime.files import atomic_write

CHUNK = 256


class TeacherStore:
    """Rows of attention (fp32) and features (fp16), in atomic files of `CHUNK` rows."""

    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.rows = folder, rows

    def refresh(self) -> None:
        """Forgets the mapped files, some of which may have been replaced."""
        _mapped.cache_clear()

    def missing(self) -> list[range]:
        """The chunks whose files are absent or cut."""
        self.refresh()
        return [chunk for chunk in self._chunks() if not self._is_whole(chunk)]

    def holes(self) -> list[int]:
        """The rows whose images could not be read. Their attention is NaN."""
        self.refresh()
        firsts = (_mapped(self._file(chunk.start))["f0"][:, 0, 0] for chunk in self._chunks())
        return np.flatnonzero(np.isnan(np.concatenate([*firsts]))).tolist()

    def is_hole(self, row: int) -> bool:
        return bool(np.isnan(_mapped(self._file(row))[row % CHUNK][0][0, 0]))

    def fill_hole(self, row: int, attention: Tensor, features: Tensor) -> None:
        records = np.load(file := self._file(row))
        records[row % CHUNK] = attention.float().cpu().numpy(), features.half().cpu().numpy()
        with atomic_write(file) as partial, partial.open("wb") as opened:
            np.save(opened, records)

    def _chunks(self) -> list[range]:
        return [range(row, min(row + CHUNK, self.rows)) for row in range(0, self.rows, CHUNK)]

    def _is_whole(self, chunk: range) -> bool:
        try:
            return len(_mapped(self._file(chunk.start))) == len(chunk)
        except (OSError, ValueError, EOFError):
            return False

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
