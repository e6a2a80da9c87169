"""A folder that `AutoModel.from_pretrained` loads, of the model type that the encoder came from."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.exports.common import (
    Classifier,
    Forward,
    labels_config,
    timm_state,
    write_json,
    write_tensors,
)
from cmtmae_mm.weights.public.model_types import ACTIVATIONS, MODEL_TYPES
from cmtmae_mm.weights.spec import EncoderSpec, Variant

TOWERS = ("clip", "siglip")  # the vision halves of image-text models
# What each type's classifier can do. CLIP's leaves out the final norm.
POOLINGS = {
    **{"vit": ("token",), "siglip": ("mean",)},
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), ("token", "mean")),
}


def to_transformers(encoder: Any, folder: Path, head: Classifier | None = None) -> Forward:
    from transformers import AutoModel, AutoModelForImageClassification

    spec = encoder.spec
    kind, (rows, columns) = _model_type(spec.variant), spec.grid
    kind = "vit" if head and kind == "vit_mae" else kind
    # DINOv2 resizes its table by itself, and only ViT holds one that is not square.
    resizes_alike = spec.variant.antialias == (kind == "dinov2_with_registers")
    own_table = (kind.startswith("dinov2") and resizes_alike) or (rows != columns and kind != "vit")
    grid = spec.position_grid if own_table else spec.grid
    config, state = _config(spec, kind, grid), _state(timm_state(encoder, grid), kind, spec.width)
    if head:
        config, state = _with_head(head, kind, config, state)
    write_json(folder / "config.json", config)
    write_preprocessing(spec, folder, (head or spec).crop_share)
    write_tensors(folder, state)
    model = (AutoModelForImageClassification if head else AutoModel).from_pretrained(folder)

    def forward(images: Tensor) -> Tensor:
        options: dict[str, Any] = {}
        if grid != spec.grid and not kind.startswith("dinov2"):
            options["interpolate_pos_encoding"] = True
        if kind == "vit_mae":  # it sorts the patches by this
            options["noise"] = torch.arange(rows * columns).expand(len(images), -1)
        if head:
            return model(images, **options).logits
        tokens = model(images, **options).last_hidden_state
        tower = getattr(model, "vision_model", model)
        return tower.post_layernorm(tokens) if kind == "clip" else tokens

    return forward


def _with_head(
    head: Classifier, kind: str, config: dict, state: keys.State
) -> tuple[dict, keys.State]:
    if head.pooling not in POOLINGS.get(kind, ()):
        raise UserError(
            f"transformers' classifier for {kind} pools its tokens in another way than this one. "
            "Export --to timm or onnx."
        )
    weight, prefix = head.weight, MODEL_TYPES[kind].prefix
    if kind.startswith("dinov2"):  # it joins the class token and the mean
        halves = [weight, torch.zeros_like(weight)]
        weight = torch.cat(halves if head.pooling == "token" else halves[::-1], dim=1)
    name = MODEL_TYPES[kind].architecture.removesuffix("Model").removesuffix("Vision")
    outer: dict[str, Any] = {
        "architectures": [f"{name}ForImageClassification"],
        **labels_config(head.classes),
    }
    outer |= {"problem_type": "multi_label_classification"} if head.is_multi_label else {}
    if kind in TOWERS:
        config = {
            "model_type": kind,
            "cmtmae_family": config["cmtmae_family"],
            "vision_config": config,
        }
    state = {prefix + k.removeprefix(prefix): v for k, v in state.items() if "pooler" not in k}
    return config | outer, state | {"classifier.weight": weight, "classifier.bias": head.bias}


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
        "num_channels": spec.channels,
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


def write_preprocessing(spec: EncoderSpec, folder: Path, crop_share: float | None) -> None:
    """In transformers' format: a centre crop, or else the whole photo."""
    height, width = spec.image_size
    share = crop_share or 1
    resized = {"height": round(height / share), "width": round(width / share)}
    config = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": resized["height"]} if crop_share and height == width else resized,
        "resample": int(Image.Resampling.BICUBIC),
        "do_center_crop": bool(crop_share),
        "crop_size": {"height": height, "width": width},
        "do_convert_rgb": spec.channels == 3,
        "rescale_factor": 1 / 255,
        "image_mean": spec.mean,
        "image_std": spec.std,
    }
    write_json(folder / "preprocessor_config.json", config)
