"""Gives mmpretrain's ViT the parts that public models have, under mmpretrain's names."""

from functools import partial
from typing import Any

import torch
from mmpretrain.models.utils import LayerScale
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.weights.positions import sincos_positions
from cmtmae_mm.weights.spec import Variant

QUICK_GELU_SLOPE = 1.702


class QuickGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(QUICK_GELU_SLOPE * x)


ACTIVATIONS = {
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
    "quick_gelu": QuickGELU,
}


def apply_variant(vit: Any, variant: Variant) -> None:
    """Also sets the position table, whose shape depends on it."""
    check_choice("backbone.arch.activation", variant.activation, ACTIVATIONS)
    if vit.out_type == "cls_token" and not variant.class_token:
        raise UserError("This encoder has no class token. Set backbone.out_type='avg_featmap'.")
    width, device = vit.embed_dims, vit.pos_embed.device
    vit.variant, vit.num_extra_tokens = variant, variant.prefix_tokens
    table = sincos_positions(variant.position_grid or vit.grid, width)
    table = table[:, int(not variant.class_token) :].float().contiguous()
    vit.pos_embed = nn.Parameter(table, vit.pos_embed.requires_grad)
    if not variant.class_token:
        vit.cls_token, vit.with_cls_token = None, False
    if variant.registers:
        vit.reg_token = nn.Parameter(0.02 * torch.randn(1, variant.registers, width))
    if variant.pre_norm:
        vit.pre_norm, vit.patch_embed.projection.bias = nn.LayerNorm(width), None
    for block in vit.layers:
        block.ffn.layers[0][1] = ACTIVATIONS[variant.activation]()  # type: ignore[operator]
        if variant.layer_scale:
            block.attn.gamma1, block.ffn.gamma2 = LayerScale(width, 1.0), LayerScale(width, 1.0)
    for module in vit.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = variant.eps
    vit.to(device)
