"""Another project's file of tensors. Their shapes and any config of it give the architecture."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import Checkpoint
from cmtmae_mm.weights.descriptions import Description, describe
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    EncoderSpec,
    EncoderWeights,
    GuessedGridSpec,
    Variant,
    config_cure,
)

_NOT_ENCODER = ("head.", "decoder_", "mask_token")


class NotAViT(UserError):
    """A file whose tensors are not those of a plain ViT."""


def from_bare_state(state: keys.State, checkpoint: Checkpoint) -> EncoderWeights:
    """Reads a plain ViT under mmpretrain's or timm's names. `state` is the checkpoint's ViT."""
    state = keys.from_timm(state, keys.MMPRETRAIN)
    state = {name: tensor for name, tensor in state.items() if not name.startswith(_NOT_ENCODER)}
    shapes = _spec_of_shapes(state, checkpoint.path)
    positions = state["pos_embed"].shape[1]
    described = describe(checkpoint, shapes, positions)
    spec = replace(
        shapes,
        heads=described.heads or _heads_of_moco_small(state, shapes),
        mean=described.mean or IMAGENET_MEAN,
        std=described.std or IMAGENET_STD,
        variant=Variant.of({"family": "vit", **(described.variant or {})}),
    )
    spec = _with_grid(spec, described.grid, positions, checkpoint.path)
    _warn_of_guesses(spec, described, checkpoint.path)
    if described.has_qkv_bias is False:
        zeros = torch.zeros(3 * spec.width)
        state |= {f"layers.{index}.attn.qkv.bias": zeros for index in range(spec.depth)}
    weights = EncoderWeights(spec, state)
    return _from_bgr(weights) if described.takes_bgr else weights


def _spec_of_shapes(state: keys.State, path: Path) -> EncoderSpec:
    """Returns the sizes that the tensors show. The grid is the largest square that fits."""
    try:
        width, channels, *patch = state[keys.PATCH_WEIGHT].shape
        side = math.isqrt(state["pos_embed"].shape[1])
        mlp_width = len(state["layers.0.ffn.layers.0.0.weight"])
    except KeyError as missing:
        raise NotAViT(
            f"{path} holds no ViT encoder: it lacks {missing}. Give a file of cmtmae_mm, or a "
            "public model's hub name or whole folder."
        ) from None
    if channels != 3 or len(patch) != 2 or patch[0] != patch[1]:
        raise UserError(
            f"{path} embeds patches of {(channels, *patch)}. Another project's file must take "
            "square patches of an RGB image."
        )
    depth = 1 + max(int(name.split(".")[1]) for name in state if name.startswith("layers."))
    return EncoderSpec(width, depth, None, mlp_width, patch[0], (side, side))


def _heads_of_moco_small(state: keys.State, shapes: EncoderSpec) -> int | None:
    """MoCo v3's ViT-S has 12 heads, where the others have 6.

    It alone trains its blocks on a patch embedding that stays as it began, and on fixed positions.
    """
    patch_bias = state.get("patch_embed.projection.bias")
    block_bias = state.get("layers.0.attn.proj.bias")
    if shapes.width != 384 or patch_bias is None or block_bias is None:
        return None
    has_fixed_positions = not state["pos_embed"][0, 0].any() and state["pos_embed"].any()
    return 12 if has_fixed_positions and block_bias.any() and not patch_bias.any() else None


def _with_grid(
    spec: EncoderSpec, described: Grid | None, positions: int, path: Path
) -> EncoderSpec:
    spec = replace(spec, grid=described) if described else GuessedGridSpec(**vars(spec))
    patches = positions - spec.variant.class_token
    if math.prod(spec.position_grid) != patches:
        cure = config_cure("img_size", "[HEIGHT, WIDTH]")
        raise UserError(
            f"{path} has {patches} patch positions, which fit no known grid.\n"
            f"Give the model's hub name or whole folder, or {cure}."
        )
    return spec


def _warn_of_guesses(spec: EncoderSpec, described: Description, path: Path) -> None:
    guesses = []
    if described.variant is None:
        guesses.append("GELU")
    if described.mean is None:
        guesses.append("ImageNet's mean and deviation")
    if isinstance(spec, GuessedGridSpec):
        guesses.append(f"a grid of {spec.grid[0]} x {spec.grid[1]} patches")
    if spec.heads is None:
        with suppress(UserError):  # it is raised again unless a config gives the heads
            guesses.append(f"{spec.usual_heads()} heads unless a config says otherwise")
    if guesses:
        is_bare = described == Description()
        gap = "does not describe its model" if is_bare else "leaves some settings open"
        warn(f"{path} {gap}. It is taken to have {', '.join(guesses)}.")


def _from_bgr(weights: EncoderWeights) -> EncoderWeights:
    """Returns the same encoder for RGB input."""
    spec, state = weights
    spec = replace(spec, mean=spec.mean[::-1], std=spec.std[::-1])
    return EncoderWeights(spec, state | {keys.PATCH_WEIGHT: state[keys.PATCH_WEIGHT].flip(1)})
