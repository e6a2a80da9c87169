"""A teacher's outputs for fixed crops, on disk."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.runtime.files import atomic_write

CHUNK = 256  # rows in each file
# The stored names of a row's two fields.
ATTENTION_FIELD = "f0"
FEATURES_FIELD = "f1"


class TeacherStore:
    """One row of attention (fp32) and features (fp16) for each crop, in files of `CHUNK` rows.

    A hole is a row whose image could not be read. Its attention is NaN.
    """

    def __init__(self, folder: Path, rows: int) -> None:
        self.folder = folder
        self.rows = rows

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        """Returns these rows' attention (B, H, N) and features (B, 1 + N, D)."""
        records = [self._record(row) for row in rows]
        attention = np.stack([record[ATTENTION_FIELD] for record in records])
        features = np.stack([record[FEATURES_FIELD] for record in records])
        return [torch.from_numpy(attention), torch.from_numpy(features)]

    def write(self, chunk: range, attention: Tensor, features: Tensor) -> None:
        _save(self._file(chunk.start), _as_records(attention, features))

    def missing(self) -> list[range]:
        """Returns the chunks whose files are absent or cut."""
        self.refresh()
        return [chunk for chunk in self._chunks() if not self._is_whole(chunk)]

    def holes(self) -> list[int]:
        self.refresh()
        holes = []
        for chunk in self._chunks():
            attention = _mapped(self._file(chunk.start))[ATTENTION_FIELD]
            is_hole = np.isnan(attention[:, 0, 0])
            holes += [chunk[index] for index in np.flatnonzero(is_hole)]
        return holes

    def is_hole(self, row: int) -> bool:
        attention = self._record(row)[ATTENTION_FIELD]
        return bool(np.isnan(attention[0, 0]))

    def fill_hole(self, row: int, attention: Tensor, features: Tensor) -> None:
        file = self._file(row)
        records = np.load(file)
        records[row % CHUNK] = _as_records(attention[None], features[None])[0]
        _save(file, records)

    def refresh(self) -> None:
        """Forgets the mapped files, some of which may have been replaced."""
        _mapped.cache_clear()

    def _chunks(self) -> list[range]:
        starts = range(0, self.rows, CHUNK)
        return [range(start, min(start + CHUNK, self.rows)) for start in starts]

    def _is_whole(self, chunk: range) -> bool:
        try:
            return len(_mapped(self._file(chunk.start))) == len(chunk)
        except (OSError, ValueError, EOFError):
            return False

    def _record(self, row: int) -> np.ndarray:
        return _mapped(self._file(row))[row % CHUNK]

    def _file(self, row: int) -> Path:
        return self.folder / f"{row // CHUNK:06}.npy"


def _as_records(attention: Tensor, features: Tensor) -> np.ndarray:
    layout = [
        (ATTENTION_FIELD, np.float32, tuple(attention.shape[1:])),
        (FEATURES_FIELD, np.float16, tuple(features.shape[1:])),
    ]
    records = np.empty(len(attention), layout)
    records[ATTENTION_FIELD] = attention.float().cpu().numpy()
    records[FEATURES_FIELD] = features.half().cpu().numpy()
    return records


def _save(path: Path, records: np.ndarray) -> None:
    with atomic_write(path) as partial, partial.open("wb") as file:
        np.save(file, records)


@lru_cache(maxsize=512)
def _mapped(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r")
