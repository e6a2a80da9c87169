"""Another project's file of tensors. Their shapes and any config of it give the architecture."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.bare_configs import Description, read_description
from cmtmae_mm.weights.checkpoints import Checkpoint
from cmtmae_mm.weights.spec import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    EncoderSpec,
    EncoderWeights,
    GuessedGridSpec,
    Variant,
    how_to_describe,
)

_NOT_ENCODER = ("head.", "decoder_", "mask_token")
_VIT_S_WIDTH = 384
_MOCO_VIT_S_HEADS = 12  # every other ViT-S has 6


class NotAViT(UserError):
    """A file whose tensors are not those of a plain ViT."""


def from_bare_state(state: keys.State, checkpoint: Checkpoint) -> EncoderWeights:
    """Reads a plain ViT under mmpretrain's or timm's names. `state` is the checkpoint's ViT."""
    state = keys.not_under(_NOT_ENCODER, keys.from_timm(state, keys.MMPRETRAIN))
    shapes = _spec_of_shapes(state, checkpoint.path)
    positions = state["pos_embed"].shape[1]
    description = read_description(checkpoint, shapes, positions)

    heads = description.heads
    if heads is None and _is_moco_vit_s(state, shapes):
        heads = _MOCO_VIT_S_HEADS
    spec = replace(
        shapes,
        heads=heads,
        grid=description.grid or shapes.grid,
        mean=description.mean or IMAGENET_MEAN,
        std=description.std or IMAGENET_STD,
        variant=Variant.of({"family": "vit", **(description.variant or {})}),
    )
    if description.grid is None:
        spec = GuessedGridSpec(**vars(spec))
    _check_grid(spec, positions, checkpoint.path)
    _warn_of_guesses(spec, description, checkpoint.path)

    if description.has_qkv_bias is False:
        zeros = torch.zeros(3 * spec.width)
        state |= {f"layers.{index}.attn.qkv.bias": zeros for index in range(spec.depth)}
    weights = EncoderWeights(spec, state)
    return _bgr_to_rgb(weights) if description.takes_bgr else weights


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
    last_block = max(int(name.split(".")[1]) for name in state if name.startswith("layers."))
    return EncoderSpec(
        width=width,
        depth=last_block + 1,
        heads=None,
        mlp_width=mlp_width,
        patch_size=patch[0],
        grid=(side, side),
    )


def _is_moco_vit_s(state: keys.State, shapes: EncoderSpec) -> bool:
    """Tells MoCo v3, which alone trains its blocks on fixed positions and a frozen patch layer."""
    patch_bias = state.get("patch_embed.projection.bias")
    block_bias = state.get("layers.0.attn.proj.bias")
    if shapes.width != _VIT_S_WIDTH or patch_bias is None or block_bias is None:
        return False
    table = state["pos_embed"]
    has_fixed_positions = table.any() and not table[0, 0].any()  # the class token's row is zero
    return bool(has_fixed_positions and block_bias.any() and not patch_bias.any())


def _check_grid(spec: EncoderSpec, positions: int, path: Path) -> None:
    patches = positions - int(spec.variant.class_token)
    if math.prod(spec.position_grid) != patches:
        advice = how_to_describe("img_size", "[HEIGHT, WIDTH]")
        raise UserError(
            f"{path} has {patches} patch positions, which fit no known grid.\n"
            f"Give the model's hub name or whole folder, or {advice}."
        )


def _warn_of_guesses(spec: EncoderSpec, description: Description, path: Path) -> None:
    guesses = []
    if description.variant is None:
        guesses.append("GELU")
    if description.mean is None:
        guesses.append("ImageNet's mean and deviation")
    if description.grid is None:
        guesses.append(f"a grid of {spec.grid[0]} x {spec.grid[1]} patches")
    if spec.heads is None:
        with suppress(UserError):  # it is raised again unless a config gives the heads
            guesses.append(f"{spec.usual_heads()} heads unless a config says otherwise")
    if guesses:
        says_nothing = description == Description()
        gap = "does not describe its model" if says_nothing else "leaves some settings open"
        warn(f"{path} {gap}. It is taken to have {', '.join(guesses)}.")


def _bgr_to_rgb(weights: EncoderWeights) -> EncoderWeights:
    """Returns the same encoder for RGB input."""
    spec, state = weights
    spec = replace(spec, mean=spec.mean[::-1], std=spec.std[::-1])
    return EncoderWeights(spec, state | {keys.PATCH_WEIGHT: state[keys.PATCH_WEIGHT].flip(1)})
