"""From a public model to weights that the backbone holds."""

from typing import Any

import torch
from torch import nn

from cmtmae_mm.errors import some
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.public.model import PublicModel, Unsupported
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights, Variant

_HEADS = ("head.", "attn_pool.")
_PLAIN_PARTS = {
    *("norm1", "attn.qkv", "attn.proj", "ls1"),
    *("norm2", "mlp.fc1", "mlp.fc2", "ls2"),
}


def to_encoder(model: PublicModel, takes_fc_norm: bool = False) -> EncoderWeights:
    """Raises `Unsupported` with what stands in the way.

    Args:
        takes_fc_norm: Also take a classifier whose only final norm follows the mean of the
            patches. An encoder applies that norm to each token, which timm does not.
    """
    has_fc_norm = isinstance(getattr(model.network, "fc_norm", None), nn.LayerNorm)
    final_norm = "fc_norm" if takes_fc_norm and has_fc_norm else "norm"
    obstacle = _obstacle(model.network, final_norm)
    if obstacle:
        raise Unsupported(model, obstacle)
    vit, block = model.network, model.network.blocks[0]
    patch_size, table = vit.patch_embed.patch_size[0], tuple(vit.patch_embed.grid_size)
    grid = model.image_size[0] // patch_size, model.image_size[1] // patch_size
    variant = Variant(
        class_token=vit.cls_token is not None,
        registers=vit.num_reg_tokens,
        layer_scale=hasattr(block.ls1, "gamma"),
        pre_norm=isinstance(vit.norm_pre, nn.LayerNorm),
        activation=str(activation_of(vit)),
        eps=getattr(vit, final_norm).eps,
        position_grid=None if table == grid else table,
        antialias=model.antialias and model.family is not None,
        family=model.family,
    )
    sizes = vit.embed_dim, len(vit.blocks), block.attn.num_heads, block.mlp.fc1.out_features
    spec = EncoderSpec(*sizes, patch_size, grid, model.mean, model.std, variant)
    return EncoderWeights(spec, keys.from_timm(_state(vit, variant), keys.MMPRETRAIN))


def activation_of(vit: Any) -> str | None:
    activation = dict(vit.named_modules()).get("blocks.0.mlp.act")
    if getattr(activation, "approximate", None) == "tanh":
        return "gelu_tanh"
    names = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}
    return names.get(type(activation).__name__)


def _obstacle(vit: Any, final_norm: str) -> str | None:
    from timm.layers import Mlp, PatchEmbed
    from timm.models.vision_transformer import Attention, Block, VisionTransformer

    if type(vit) is not VisionTransformer:
        gated = getattr(getattr(vit, "config", None), "use_swiglu_ffn", False)
        return f"a {type(vit).__name__}{' with a SwiGLU' * gated}"
    block, stem = vit.blocks[-1], vit.patch_embed
    parts = [(stem, PatchEmbed), (block, Block)]
    if type(block) is Block:
        parts += (block.attn, Attention), (block.mlp, Mlp)
    if other := [type(part).__name__ for part, plain in parts if type(part) is not plain]:
        return f"its {other[0]}"
    extra = {name.rpartition(".")[0] for name, _ in block.named_parameters()} - _PLAIN_PARTS
    obstacles = {
        f"its blocks' {some(extra)}": bool(extra),
        "a ViT without a position table": vit.pos_embed is None,
        "a ViT without a final LayerNorm": not isinstance(getattr(vit, final_norm), nn.LayerNorm),
        f"the activation {type(block.mlp.act).__name__}": activation_of(vit) is None,
        "a norm in the patch embedding": not isinstance(stem.norm, nn.Identity),
        "patches that are not square RGB": stem.proj.weight.shape[1:]
        != (3, stem.patch_size[0], stem.patch_size[0]),
    }
    return next((feature for feature, present in obstacles.items() if present), None)


def _state(vit: Any, variant: Variant) -> keys.State:
    """Our table has a row for the class token and none for registers; a missing bias is zero."""
    state = {k: v for k, v in vit.state_dict().items() if not k.startswith(_HEADS)}
    table, first = state["pos_embed"], int(variant.class_token)
    if vit.no_embed_class:
        state["pos_embed"] = torch.cat([torch.zeros_like(table[:, :first]), table], dim=1)
    elif variant.registers:
        state["reg_token"] = state["reg_token"] + table[:, first : variant.prefix_tokens]
        state["pos_embed"] = torch.cat([table[:, :first], table[:, variant.prefix_tokens :]], dim=1)
    for name, layer in vit.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, nn.Linear) and layer.bias is None:
            state[f"{name}.bias"] = torch.zeros(layer.out_features)
    return state
