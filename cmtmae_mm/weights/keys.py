"""Parameter names of the same ViT in different libraries."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

State = dict[str, Tensor]
# Pairs the start of a library's name with timm's. `#` is the block number; the first match wins.
NameTable = Sequence[tuple[str, str]]

MMPRETRAIN: NameTable = [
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


def under(prefix: str, state: State) -> State:
    """Returns the tensors whose names start with `prefix`, named without it."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in state.items()
        if name.startswith(prefix)
    }


def not_under(prefixes: str | tuple[str, ...], state: State) -> State:
    """Returns the tensors whose names start with none of `prefixes`."""
    return {name: tensor for name, tensor in state.items() if not name.startswith(prefixes)}


def to_timm(state: State, table: NameTable) -> State:
    return {_renamed(name, table): tensor for name, tensor in state.items()}


def from_timm(state: State, table: NameTable) -> State:
    inverse = [(timm_start, start) for start, timm_start in table]
    return {_renamed(name, inverse): tensor for name, tensor in state.items()}


def _renamed(name: str, table: NameTable) -> str:
    for old_start, new_start in table:
        pattern = r"(\d+)".join(re.escape(part) for part in old_start.split("#"))
        renamed, matches = re.subn(f"^{pattern}", new_start.replace("#", r"\g<1>"), name)
        if matches:
            return renamed
    return name


def fuse_qkv(state: State) -> State:
    """Joins each block's query, key and value layers into one."""
    fused = dict(state)
    for name in state:
        if ".query." in name:
            parts = [fused.pop(name.replace("query", part)) for part in _QKV]
            fused[name.replace("query", "qkv")] = torch.cat(parts)
    return fused


def split_qkv(state: State) -> State:
    """Undoes `fuse_qkv`."""
    split = dict(state)
    for name in state:
        if ".qkv." in name:
            for part, tensor in zip(_QKV, split.pop(name).chunk(3), strict=True):
                split[name.replace("qkv", part)] = tensor.clone()
    return split


def timm_mlp_ratio(width: int, mlp_width: int) -> float:
    """Returns the ratio from which timm builds an MLP of this width."""
    if mlp_width % width == 0:
        return mlp_width / width
    return (mlp_width + 0.5) / width  # timm rounds width * ratio down
