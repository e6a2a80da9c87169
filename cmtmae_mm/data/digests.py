"""Tells files and weights apart by their bytes."""

import hashlib
from pathlib import Path

import torch

from cmtmae_mm.data.decode import Member, bytes_of
from cmtmae_mm.runtime.files import digest_of_bytes


def digest_of(source: Path | Member) -> str:
    with bytes_of(source) as file:
        return digest_of_bytes(file)


def digest_of_state(state: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        tensor_bytes = state[name].contiguous().flatten().view(torch.uint8)
        digest.update(tensor_bytes.numpy().data)
    return digest.hexdigest()[:8]
