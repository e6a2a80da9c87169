"""Joins micro-batches into the one batch that hooks see and may change, and splits it again."""

from typing import Any

import torch
from torch import Tensor

from cmtmae_mm.models.preprocessor import is_stored_output

Batch = dict[str, Any]


def rows_in(batch: Batch) -> int:
    inputs = batch["inputs"]
    return len(inputs[0] if _holds_batches("inputs", inputs) else inputs)


def join(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    joined = {}
    for key in parts[0]:
        values = [part[key] for part in parts]
        if _holds_batches(key, values[0]):
            joined[key] = [_concatenated(column) for column in zip(*values, strict=True)]
        else:
            joined[key] = _concatenated(values)
    return joined


def _concatenated(values: Any) -> Any:
    """Joins tensors, dicts or lists."""
    first = values[0]
    if isinstance(first, Tensor):
        joined = torch.cat(values)
        return joined.pin_memory() if first.is_pinned() else joined
    if isinstance(first, dict):
        return {key: item for value in values for key, item in value.items()}
    return [item for value in values for item in value]


def split(batch: Batch, count: int) -> list[Batch]:
    """Returns `count` parts of the batch, as even as can be, the longer ones first."""
    if count == 1:
        return [batch]
    rows = rows_in(batch)
    size, longer_parts = divmod(rows, count)
    parts = []
    start = 0
    for number in range(count):
        stop = start + size + 1 if number < longer_parts else start + size
        parts.append(_rows_of(batch, slice(start, stop)))
        start = stop
    return parts


def _rows_of(batch: Batch, rows: slice) -> Batch:
    """Returns these rows of the batch. A value that has no row for each image stays whole."""
    part: Batch = {}
    for key, value in batch.items():
        if _holds_batches(key, value):
            part[key] = [inner_batch[rows] for inner_batch in value]
        elif isinstance(value, list | Tensor) and len(value) == rows_in(batch):
            part[key] = value[rows]
        else:
            part[key] = value
    return part


def _holds_batches(key: str, value: Any) -> bool:
    """Whether the value is a list of batches, as stored outputs and `MultiView`'s inputs are."""
    if key == "inputs" and isinstance(value, list):
        is_image = getattr(value[0], "ndim", 0) == 3  # `pseudo_collate` gives a list of those
        return not is_image
    return is_stored_output(key)
