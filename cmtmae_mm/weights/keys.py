"""Parameter names of the same ViT in different libraries."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

State = dict[str, Tensor]

# Each table pairs a name's start with timm's; `#` is the block number, and the first match wins.
MMPRETRAIN = [
    ("patch_embed.projection.", "patch_embed.proj."),
    ("layers.#.ln1.", "blocks.#.norm1."),
    ("layers.#.ln2.", "blocks.#.norm2."),
    ("layers.#.attn.gamma1.weight", "blocks.#.ls1.gamma"),
    ("layers.#.ffn.gamma2.weight", "blocks.#.ls2.gamma"),
    ("layers.#.attn.", "blocks.#.attn."),
    ("layers.#.ffn.layers.0.0.", "blocks.#.mlp.fc1."),
    ("layers.#.ffn.layers.1.", "blocks.#.mlp.fc2."),
    ("pre_norm.", "norm_pre."),
    ("ln1.", "norm."),
    ("ln2.", "fc_norm."),  # a classifier's norm after the mean of the patches
]
PATCH_WEIGHT = "patch_embed.projection.weight"
_QKV = ("query", "key", "value")


def to_timm(state: State, table: Iterable[tuple[str, str]]) -> State:
    return {_rename(name, table): tensor for name, tensor in state.items()}


def from_timm(state: State, table: Iterable[tuple[str, str]]) -> State:
    return to_timm(state, [(timm, other) for other, timm in table])


def _rename(name: str, table: Iterable[tuple[str, str]]) -> str:
    for old, new in table:
        pattern = "^" + r"(\d+)".join(map(re.escape, old.split("#")))
        renamed, matched = re.subn(pattern, new.replace("#", r"\g<1>"), name)
        if matched:
            return renamed
    return name


def fuse_qkv(state: State) -> State:
    fused = dict(state)
    for name in [name for name in state if ".query." in name]:
        parts = [fused.pop(name.replace("query", part)) for part in _QKV]
        fused[name.replace("query", "qkv")] = torch.cat(parts)
    return fused


def split_qkv(state: State) -> State:
    split = dict(state)
    for name in [name for name in state if ".qkv." in name]:
        for part, tensor in zip(_QKV, split.pop(name).chunk(3), strict=True):
            split[name.replace("qkv", part)] = tensor.clone()
    return split


def under(prefix: str, state: State) -> State:
    """The tensors whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def timm_mlp_ratio(width: int, mlp_width: int) -> float:
    """timm rounds width * ratio down, so an inexact ratio gets half a unit to spare."""
    return mlp_width / width if mlp_width % width == 0 else (mlp_width + 0.5) / width
