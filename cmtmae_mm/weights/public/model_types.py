"""The model types of transformers that the backbone holds, for reading and for exporting."""

from typing import Any, NamedTuple

_VIT_STEM = [
    ("embeddings.cls_token", "cls_token"),
    ("embeddings.position_embeddings", "pos_embed"),
    ("embeddings.patch_embeddings.projection.", "patch_embed.proj."),
    ("encoder.layer.#.attention.output.dense.", "blocks.#.attn.proj."),
    ("encoder.layer.#.attention.attention.", "blocks.#.attn."),
    ("layernorm.", "norm."),
]
_VIT = [
    *_VIT_STEM,
    ("encoder.layer.#.layernorm_before.", "blocks.#.norm1."),
    ("encoder.layer.#.layernorm_after.", "blocks.#.norm2."),
    ("encoder.layer.#.intermediate.dense.", "blocks.#.mlp.fc1."),
    ("encoder.layer.#.output.dense.", "blocks.#.mlp.fc2."),
]
_DINOV2 = [
    *_VIT_STEM,
    ("embeddings.register_tokens", "reg_token"),
    ("encoder.layer.#.layer_scale1.lambda1", "blocks.#.ls1.gamma"),
    ("encoder.layer.#.layer_scale2.lambda1", "blocks.#.ls2.gamma"),
    ("encoder.layer.#.", "blocks.#."),
]
_CLIP = [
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
_SIGLIP = [
    *_CLIP,
    ("head.probe", "attn_pool.latent"),
    ("head.attention.out_proj.", "attn_pool.proj."),
    ("head.layernorm.", "attn_pool.norm."),
    ("head.", "attn_pool."),
]
# A config may leave out what equals its class's defaults.
_BASE = {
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


class ModelType(NamedTuple):
    names: list[tuple[str, str]]  # a table as in weights/keys.py
    prefix: str  # of the vision tower's names in a larger model
    architecture: str  # the class of the tower alone
    defaults: dict[str, Any]


_DINOV2_BASE = _BASE | {"mlp_ratio": 4, "patch_size": 14}
MODEL_TYPES = {
    "vit": ModelType(_VIT, "vit.", "ViTModel", _BASE | {"layer_norm_eps": 1e-12}),
    "vit_mae": ModelType(_VIT, "vit.", "ViTMAEModel", _BASE | {"layer_norm_eps": 1e-12}),
    "dinov2": ModelType(_DINOV2, "dinov2.", "Dinov2Model", _DINOV2_BASE),
    "dinov2_with_registers": ModelType(
        _DINOV2,
        "dinov2_with_registers.",
        "Dinov2WithRegistersModel",
        _DINOV2_BASE | {"num_register_tokens": 4, "patch_size": 16},
    ),
    "clip": ModelType(
        _CLIP,
        "vision_model.",
        "CLIPVisionModel",
        _BASE | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    ),
    "siglip": ModelType(
        _SIGLIP, "vision_model.", "SiglipVisionModel", _BASE | {"hidden_act": "gelu_pytorch_tanh"}
    ),
}
# transformers' names for the backbone's activations, the usual one first.
ACTIVATIONS = {
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    "quick_gelu": ("quick_gelu",),
}
