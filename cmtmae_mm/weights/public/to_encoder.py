"""From a public model to weights that the backbone holds."""

from typing import Any

import torch
from torch import nn

from cmtmae_mm.errors import some
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.origin import shareable
from cmtmae_mm.weights.public.model import PublicModel, Unsupported
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights, Variant

_HEADS = ("head.", "attn_pool.")
_BLOCK_LAYERS = {"norm1", "attn.qkv", "attn.proj", "ls1", "norm2", "mlp.fc1", "mlp.fc2", "ls2"}
_ACTIVATION_OF_CLASS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}


def to_encoder(model: PublicModel, takes_fc_norm: bool = False) -> EncoderWeights:
    """Converts a plain ViT, and raises `Unsupported` for any other model.

    Args:
        takes_fc_norm: Also take a classifier whose only final norm follows the mean of the
            patches. An encoder applies that norm to each token, which timm does not.
    """
    vit = model.network
    final_norm = getattr(vit, "norm", None)
    if takes_fc_norm and isinstance(getattr(vit, "fc_norm", None), nn.LayerNorm):
        final_norm = vit.fc_norm
    obstacle = _other_class(vit) or _other_setting(vit, final_norm)
    if obstacle:
        raise Unsupported(model, obstacle)
    spec = _spec_of(model, final_norm)
    state = keys.from_timm(_encoder_state(vit, spec.variant), keys.MMPRETRAIN)
    return EncoderWeights(spec, state)


def activation_of(vit: Any) -> str | None:
    """Returns our name for a timm ViT's activation, or None if the backbone lacks it."""
    activation = dict(vit.named_modules()).get("blocks.0.mlp.act")
    if getattr(activation, "approximate", None) == "tanh":
        return "gelu_tanh"
    return _ACTIVATION_OF_CLASS.get(type(activation).__name__)


def _other_class(vit: Any) -> str | None:
    """Names the network, or the first part of it, that is not of timm's plain class."""
    from timm.layers import Mlp, PatchEmbed
    from timm.models.vision_transformer import Attention, Block, VisionTransformer

    if type(vit) is not VisionTransformer:
        has_swiglu = getattr(getattr(vit, "config", None), "use_swiglu_ffn", False)
        network = f"a {type(vit).__name__}"
        return f"{network} with a SwiGLU" if has_swiglu else network
    block = vit.blocks[-1]
    plain_classes = [(vit.patch_embed, PatchEmbed), (block, Block)]
    if type(block) is Block:
        plain_classes += [(block.attn, Attention), (block.mlp, Mlp)]
    for part, plain_class in plain_classes:
        if type(part) is not plain_class:
            return f"its {type(part).__name__}"
    return None


def _other_setting(vit: Any, final_norm: Any) -> str | None:
    """Names the first setting of a timm ViT that the backbone lacks."""
    block = vit.blocks[-1]
    layers = {name.rpartition(".")[0] for name, _ in block.named_parameters()}
    if layers - _BLOCK_LAYERS:
        return f"its blocks' {some(layers - _BLOCK_LAYERS)}"
    if vit.pos_embed is None:
        return "a ViT without a position table"
    if not isinstance(final_norm, nn.LayerNorm):
        return "a ViT without a final LayerNorm"
    if activation_of(vit) is None:
        return f"the activation {type(block.mlp.act).__name__}"
    if not isinstance(vit.patch_embed.norm, nn.Identity):
        return "a norm in the patch embedding"
    _, channels, patch_height, patch_width = vit.patch_embed.proj.weight.shape
    if channels != 3 or patch_height != patch_width:
        return "patches that are not square RGB"
    return None


def _spec_of(model: PublicModel, final_norm: Any) -> EncoderSpec:
    vit = model.network
    block = vit.blocks[0]
    patch_size = vit.patch_embed.patch_size[0]
    height, width = model.image_size
    grid = height // patch_size, width // patch_size
    table_grid = tuple(vit.patch_embed.grid_size)
    variant = Variant(
        class_token=vit.cls_token is not None,
        registers=vit.num_reg_tokens,
        layer_scale=hasattr(block.ls1, "gamma"),
        pre_norm=isinstance(vit.norm_pre, nn.LayerNorm),
        activation=str(activation_of(vit)),
        eps=final_norm.eps,
        position_grid=None if table_grid == grid else table_grid,
        antialias=model.antialias and model.family is not None,
        family=model.family,
    )
    return EncoderSpec(
        width=vit.embed_dim,
        depth=len(vit.blocks),
        heads=block.attn.num_heads,
        mlp_width=block.mlp.fc1.out_features,
        patch_size=patch_size,
        grid=grid,
        mean=model.mean,
        std=model.std,
        variant=variant,
        start=shareable(model.name),
    )


def _encoder_state(vit: Any, variant: Variant) -> keys.State:
    """Returns the tensors in our layout, still under timm's names."""
    state = keys.not_under(_HEADS, vit.state_dict())

    # Our table has a row for the class token, and none for the registers.
    table = state["pos_embed"]
    class_tokens = int(variant.class_token)
    class_rows = table[:, :class_tokens]
    if vit.no_embed_class:
        state["pos_embed"] = torch.cat([torch.zeros_like(class_rows), table], dim=1)
    elif variant.registers:
        state["reg_token"] = state["reg_token"] + table[:, class_tokens : variant.prefix_tokens]
        state["pos_embed"] = torch.cat([class_rows, table[:, variant.prefix_tokens :]], dim=1)

    # Our blocks' layers always have a bias.
    for name, layer in vit.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, nn.Linear) and layer.bias is None:
            state[f"{name}.bias"] = torch.zeros(layer.out_features)
    return state
