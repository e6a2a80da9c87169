"""A folder that `AutoModel.from_pretrained` loads, of the model type that the encoder came from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.exports.common import timm_state, write_json
from cmtmae_mm.weights.public.model_types import ACTIVATIONS, MODEL_TYPES
from cmtmae_mm.weights.spec import CROP_SHARE, EncoderSpec, Variant

TOWERS = ("clip", "siglip")  # the vision halves of image-text models


def to_transformers(encoder: Any, folder: Path) -> Callable[[Tensor], Tensor]:
    from transformers import AutoModel

    spec = encoder.spec
    kind, (rows, columns) = _model_type(spec.variant), spec.grid
    # DINOv2 resizes its table by itself, and only ViT holds one that is not square.
    resizes_alike = spec.variant.antialias == (kind == "dinov2_with_registers")
    own_table = (kind.startswith("dinov2") and resizes_alike) or (rows != columns and kind != "vit")
    grid = spec.position_grid if own_table else spec.grid
    write_json(folder / "config.json", _config(spec, kind, grid))
    write_preprocessing(spec, folder)
    state = _state(timm_state(encoder, grid), kind, spec.width)
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
    model = AutoModel.from_pretrained(folder)

    def forward(images: Tensor) -> Tensor:
        options: dict[str, Any] = {}
        if grid != spec.grid and not kind.startswith("dinov2"):
            options["interpolate_pos_encoding"] = True
        if kind == "vit_mae":  # it sorts the patches by this
            options["noise"] = torch.arange(rows * columns).expand(len(images), -1)
        tokens = model(images, **options).last_hidden_state
        tower = getattr(model, "vision_model", model)
        return tower.post_layernorm(tokens) if kind == "clip" else tokens

    return forward


def _model_type(variant: Variant) -> str:
    parts = variant.class_token, variant.layer_scale, variant.pre_norm, variant.registers > 0
    kind = {
        (True, False, False, False): "vit_mae" if variant.family == "vit_mae" else "vit",
        (True, True, False, False): "dinov2",
        (True, True, False, True): "dinov2_with_registers",
        (True, False, True, False): "clip",
        (False, False, False, False): "siglip",
    }.get(parts)
    if kind is None:
        raise UserError(f"transformers has no ViT with {variant.options()}. Export --to timm.")
    return kind


def _config(spec: EncoderSpec, kind: str, grid: tuple[int, int]) -> dict[str, Any]:
    height, width = (side * spec.patch_size for side in grid)
    config = {
        "model_type": f"{kind}_vision_model" if kind in TOWERS else kind,
        "architectures": [MODEL_TYPES[kind].architecture],
        "cmtmae_family": spec.variant.family,
        "image_size": height if height == width else (height, width),
        "patch_size": spec.patch_size,
        "hidden_size": spec.width,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.heads,
        "intermediate_size": spec.mlp_width,
        "hidden_act": ACTIVATIONS[spec.variant.activation][0],
        "layer_norm_eps": spec.variant.eps,
    }
    if kind.startswith("dinov2"):
        if spec.mlp_width % spec.width:
            raise UserError("transformers' DINOv2 needs a whole MLP ratio. Export --to timm.")
        config["mlp_ratio"] = spec.mlp_width // spec.width
    own: dict[str, dict] = {
        "dinov2_with_registers": {"num_register_tokens": spec.variant.registers},
        "vit_mae": {"mask_ratio": 0.0},
        "siglip": {"vision_use_head": False},
    }
    return config | own.get(kind, {})


def _state(state: keys.State, kind: str, width: int) -> keys.State:
    if kind in TOWERS:
        state["pos_embed"] = state["pos_embed"][0]
    if kind == "clip":
        state["cls_token"] = state["cls_token"].flatten()
    state = keys.from_timm(keys.split_qkv(state), MODEL_TYPES[kind].names)
    if kind in TOWERS:
        return {MODEL_TYPES[kind].prefix + name: tensor for name, tensor in state.items()}
    # Left out, these would be random at every load.
    if kind == "vit":
        state |= {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}
    if kind.startswith("dinov2"):
        state["embeddings.mask_token"] = torch.zeros(1, width)
    return state


def write_preprocessing(spec: EncoderSpec, folder: Path) -> None:
    """In transformers' format: the same centre crop as `cmtmae embed` takes."""
    height, width = spec.image_size
    resized = {"height": round(height / CROP_SHARE), "width": round(width / CROP_SHARE)}
    config = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": resized["height"]} if height == width else resized,
        "resample": int(Image.Resampling.BICUBIC),
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "rescale_factor": 1 / 255,
        "image_mean": spec.mean,
        "image_std": spec.std,
    }
    write_json(folder / "preprocessor_config.json", config)
