"""The model types of transformers that the backbone holds, for reading and for exporting."""

from typing import Any, NamedTuple

from cmtmae_mm.weights.keys import NameTable


class ModelType(NamedTuple):
    names: NameTable
    prefix: str  # of the vision tower's names in a larger model
    architecture: str  # the class of the tower alone
    defaults: dict[str, Any]  # of its config, which may leave them out


_SHARED_NAMES = [  # of ViT and DINOv2
    ("embeddings.cls_token", "cls_token"),
    ("embeddings.position_embeddings", "pos_embed"),
    ("embeddings.patch_embeddings.projection.", "patch_embed.proj."),
    ("encoder.layer.#.attention.output.dense.", "blocks.#.attn.proj."),
    ("encoder.layer.#.attention.attention.", "blocks.#.attn."),
    ("layernorm.", "norm."),
]
_VIT_NAMES = [
    *_SHARED_NAMES,
    ("encoder.layer.#.layernorm_before.", "blocks.#.norm1."),
    ("encoder.layer.#.layernorm_after.", "blocks.#.norm2."),
    ("encoder.layer.#.intermediate.dense.", "blocks.#.mlp.fc1."),
    ("encoder.layer.#.output.dense.", "blocks.#.mlp.fc2."),
]
_DINOV2_NAMES = [
    *_SHARED_NAMES,
    ("embeddings.register_tokens", "reg_token"),
    ("encoder.layer.#.layer_scale1.lambda1", "blocks.#.ls1.gamma"),
    ("encoder.layer.#.layer_scale2.lambda1", "blocks.#.ls2.gamma"),
    ("encoder.layer.#.", "blocks.#."),
]
_CLIP_NAMES = [
    ("embeddings.class_embedding", "cls_token"),
    ("embeddings.position_embedding.weight", "pos_embed"),
    ("embeddings.patch_embedding.", "patch_embed.proj."),
    ("pre_layrnorm.", "norm_pre."),  # transformers' spelling
    ("encoder.layers.#.layer_norm1.", "blocks.#.norm1."),
    ("encoder.layers.#.layer_norm2.", "blocks.#.norm2."),
    ("encoder.layers.#.self_attn.q_proj.", "blocks.#.attn.query."),
    ("encoder.layers.#.self_attn.k_proj.", "blocks.#.attn.key."),
    ("encoder.layers.#.self_attn.v_proj.", "blocks.#.attn.value."),
    ("encoder.layers.#.self_attn.out_proj.", "blocks.#.attn.proj."),
    ("encoder.layers.#.", "blocks.#."),
    ("post_layernorm.", "norm."),
]
_SIGLIP_NAMES = [
    *_CLIP_NAMES,
    ("head.probe", "attn_pool.latent"),
    ("head.attention.out_proj.", "attn_pool.proj."),
    ("head.layernorm.", "attn_pool.norm."),
    ("head.", "attn_pool."),
]

_VIT_B = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "qkv_bias": True,
}

MODEL_TYPES = {
    "vit": ModelType(
        names=_VIT_NAMES,
        prefix="vit.",
        architecture="ViTModel",
        defaults=_VIT_B | {"layer_norm_eps": 1e-12},
    ),
    "vit_mae": ModelType(
        names=_VIT_NAMES,
        prefix="vit.",
        architecture="ViTMAEModel",
        defaults=_VIT_B | {"layer_norm_eps": 1e-12},
    ),
    "dinov2": ModelType(
        names=_DINOV2_NAMES,
        prefix="dinov2.",
        architecture="Dinov2Model",
        defaults=_VIT_B | {"mlp_ratio": 4, "patch_size": 14},
    ),
    "dinov2_with_registers": ModelType(
        names=_DINOV2_NAMES,
        prefix="dinov2_with_registers.",
        architecture="Dinov2WithRegistersModel",
        defaults=_VIT_B | {"mlp_ratio": 4, "num_register_tokens": 4},
    ),
    "clip": ModelType(
        names=_CLIP_NAMES,
        prefix="vision_model.",
        architecture="CLIPVisionModel",
        defaults=_VIT_B | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    ),
    "siglip": ModelType(
        names=_SIGLIP_NAMES,
        prefix="vision_model.",
        architecture="SiglipVisionModel",
        defaults=_VIT_B | {"hidden_act": "gelu_pytorch_tanh"},
    ),
}

# transformers' names for the backbone's activations, the usual one first.
HIDDEN_ACTS = {
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    "quick_gelu": ("quick_gelu",),
}
