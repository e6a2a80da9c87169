"""The ViT's architecture: choosing it, and giving mmpretrain's ViT the parts of public models."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from mmpretrain.models import MAEViT
from mmpretrain.models.utils import LayerScale
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice, check_keys
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.positions import Grid, sincos_positions
from cmtmae_mm.weights.spec import VARIANT_KEYS, Variant

SIZE_KEYS = ("embed_dims", "num_layers", "num_heads", "feedforward_channels")
ARCH_ZOO = {
    **MAEViT.arch_zoo,
    "mini": {"embed_dims": 192, "num_layers": 4, "num_heads": 3, "feedforward_channels": 768},
}
MOST_PATCHES = 128**2
QUICK_GELU_SLOPE = 1.702


class Architecture(NamedTuple):
    sizes: dict[str, int]  # by `SIZE_KEYS`
    variant: Variant
    patch_size: int
    channels: int


def choose_architecture(
    arch: str | dict | None, patch_size: int | None, channels: int | None, init_cfg: Any
) -> Architecture:
    """Returns what the config gives, filled in from the encoder in `init_cfg` or from ViT-B/16.

    Loading later refuses an encoder that differs from the config.
    """
    if isinstance(arch, str):
        check_choice("backbone.arch", arch, ARCH_ZOO)
    configured = ARCH_ZOO[arch] if isinstance(arch, str) else dict(arch or {})
    check_keys("backbone.arch", configured, (*SIZE_KEYS, *VARIANT_KEYS))

    defaults: dict[str, Any] = {"arch": {} if configured else ARCH_ZOO["b"], "patch_size": 16}
    is_complete = patch_size and configured.keys() >= {*SIZE_KEYS, "family"}
    if init_cfg and not is_complete:
        defaults = _options_of_encoder(init_cfg, configured.get("num_heads")) or defaults

    options = defaults.get("arch", {}) | configured
    missing = sorted(key for key in SIZE_KEYS if key not in options)
    if missing:
        raise UserError(f"backbone.arch lacks {', '.join(missing)}.")
    if channels is None:
        channels = defaults.get("in_channels", 3)
    if not isinstance(channels, int) or channels < 1:
        raise UserError(f"backbone.in_channels is {channels}; it must be a whole number from 1.")
    return Architecture(
        sizes={key: options[key] for key in SIZE_KEYS},
        variant=Variant.of(options),
        patch_size=patch_size or defaults["patch_size"],
        channels=channels,
    )


def _options_of_encoder(init_cfg: Any, configured_heads: int | None) -> dict[str, Any] | None:
    try:
        checkpoint, prefix = pretrained_in(init_cfg)
        spec = read_encoder(checkpoint, prefix).spec
    except UserError:  # a resumed run needs no encoder; `init_weights` raises it again
        return None
    return replace(spec, heads=configured_heads or spec.heads).backbone_options()


def pretrained_in(init_cfg: Any) -> tuple[str, str | None]:
    """Returns the checkpoint and the prefix that a backbone's `init_cfg` names."""
    if isinstance(init_cfg, list) and len(init_cfg) == 1:
        init_cfg = init_cfg[0]
    init_type = init_cfg.get("type", "Pretrained") if isinstance(init_cfg, dict) else None
    if "Pretrained" not in str(init_type) or not init_cfg.get("checkpoint"):
        raise UserError(
            "The backbone's init_cfg must be dict(type='Pretrained', checkpoint=ENCODER), "
            "or None to start from random weights."
        )
    check_keys("init_cfg", init_cfg, ("type", "checkpoint", "prefix", "map_location"))
    return init_cfg["checkpoint"], init_cfg.get("prefix")


def grid_of(size: Sequence[int], patch_size: int) -> Grid:
    """Returns the rows and columns of patches in an image, which they must fill exactly."""
    height, width = size
    if height % patch_size or width % patch_size or min(size) < patch_size:
        raise UserError(
            f"The image size {height}x{width} is not a multiple of the patch size {patch_size}."
        )
    return height // patch_size, width // patch_size


def chosen_grid(size: Sequence[int], patch_size: int) -> Grid:
    """Returns the grid of a user's `--image-size`, which may have `MOST_PATCHES`."""
    height, width = size
    patches = height * width // patch_size**2
    if patches > MOST_PATCHES:
        raise UserError(
            f"The image size {height}x{width} has {patches:,} patches; "
            f"the limit is {MOST_PATCHES:,}. Choose a smaller one."
        )
    return grid_of(size, patch_size)


class QuickGELU(nn.Module):
    """The approximation of GELU that OpenAI's CLIP was trained with."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(QUICK_GELU_SLOPE * x)


def apply_variant(vit: Any, variant: Variant) -> None:
    """Gives a ViT the variant's parts under mmpretrain's names, and a position table to match."""
    activations: dict[str, Any] = {
        "gelu": nn.GELU,
        "gelu_tanh": partial(nn.GELU, approximate="tanh"),
        "quick_gelu": QuickGELU,
    }
    check_choice("backbone.arch.activation", variant.activation, activations)
    if vit.out_type == "cls_token" and not variant.class_token:
        raise UserError("This encoder has no class token. Set backbone.out_type='avg_featmap'.")
    width = vit.embed_dims
    device = vit.pos_embed.device
    vit.variant = variant
    vit.num_extra_tokens = variant.prefix_tokens

    positions = sincos_positions(variant.position_grid or vit.grid, width)
    if not variant.class_token:
        positions = positions[:, 1:]
        vit.cls_token = None
        vit.with_cls_token = False
    vit.pos_embed = nn.Parameter(positions.float().contiguous(), vit.pos_embed.requires_grad)
    if variant.registers:
        vit.reg_token = nn.Parameter(0.02 * torch.randn(1, variant.registers, width))
    if variant.pre_norm:
        vit.pre_norm = nn.LayerNorm(width)
        vit.patch_embed.projection.bias = None

    for block in vit.layers:
        block.ffn.layers[0][1] = activations[variant.activation]()
        if variant.layer_scale:
            block.attn.gamma1 = LayerScale(width, 1.0)
            block.ffn.gamma2 = LayerScale(width, 1.0)
    for module in vit.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = variant.eps
    vit.to(device)
