"""Joins micro-batches into the one batch that hooks see and may change, and splits it again."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from cmtmae_mm.models.preprocessor import is_stored_output

Batch = dict[str, Any]


def join(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    joined = {}
    for key, first in parts[0].items():
        values = [part[key] for part in parts]
        columns = _holds_batches(key, first)
        joined[key] = list(map(_chain, zip(*values, strict=True))) if columns else _chain(values)
    return joined


def split(batch: Batch, count: int) -> list[Batch]:
    """As evenly as can be, the longer parts first."""
    if count == 1:
        return [batch]
    rows = rows_in(batch)
    edges = accumulate((rows // count + (i < rows % count) for i in range(count)), initial=0)
    return [
        {key: _cut(key, value, slice(*ends), rows) for key, value in batch.items()}
        for ends in pairwise(edges)
    ]


def rows_in(batch: Batch) -> int:
    inputs = batch["inputs"]
    return len(inputs[0] if _holds_batches("inputs", inputs) else inputs)


def _holds_batches(key: str, value: Any) -> bool:
    """`MultiView` gives a list of batches as `inputs`, and `pseudo_collate` a list of images."""
    views = key == "inputs" and isinstance(value, list) and getattr(value[0], "ndim", 0) != 3
    return views or is_stored_output(key)


def _cut(key: str, value: Any, part: slice, rows: int) -> Any:
    if _holds_batches(key, value):
        return [each[part] for each in value]
    return value[part] if isinstance(value, list | Tensor) and len(value) == rows else value


def _chain(values: Any) -> Any:
    if isinstance(first := values[0], Tensor):
        joined = torch.cat(values)
        return joined.pin_memory() if first.is_pinned() else joined
    if isinstance(first, dict):
        return {key: item for value in values for key, item in value.items()}
    return [item for value in values for item in value]
