"""Writes a folder that `AutoModel.from_pretrained` loads, of the encoder's own model type."""

import math
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.files import write_json
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.exports.common import (
    Classifier,
    Forward,
    labels_config,
    timm_state,
    write_model_folder,
)
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.public.model_types import HIDDEN_ACTS, MODEL_TYPES
from cmtmae_mm.weights.spec import EncoderSpec, Variant

OPTIONAL_PARTS = ("class_token", "layer_scale", "pre_norm", "registers")  # of a `Variant`
MODEL_TYPE_BY_PARTS = {
    ("class_token",): "vit",
    ("class_token", "layer_scale"): "dinov2",
    ("class_token", "layer_scale", "registers"): "dinov2_with_registers",
    ("class_token", "pre_norm"): "clip",
    (): "siglip",
}
VISION_TOWERS = ("clip", "siglip")  # the vision halves of image-text models
DINOV2_TYPES = ("dinov2", "dinov2_with_registers")
# How each type's classifier can pool. CLIP's leaves out the final norm, so it matches none of ours.
CLASSIFIER_POOLINGS = {
    "vit": ("token",),
    "siglip": ("mean",),
    "dinov2": ("token", "mean"),
    "dinov2_with_registers": ("token", "mean"),
}


def write_transformers(encoder: Any, folder: Path, head: Classifier | None = None) -> Forward:
    """Writes an `Encoder`, or a classifier on it, and loads it back."""
    spec = encoder.spec
    model_type = _model_type(spec.variant)
    if head and model_type == "vit_mae":  # which has no classifier
        model_type = "vit"
    table_grid = _table_grid(spec, model_type)
    config = _encoder_config(spec, model_type, table_grid)
    state = _encoder_state(timm_state(encoder, table_grid), model_type, spec.width)
    if head:
        config = _classifier_config(config, head, model_type)
        state = _classifier_state(state, head, model_type)
    write_model_folder(folder, config, state)
    write_preprocessing(spec, folder, head.crop_share if head else spec.crop_share)

    options = {}
    if table_grid != spec.grid and model_type not in DINOV2_TYPES:  # DINOv2 does so unasked
        options["interpolate_pos_encoding"] = True
    if head:
        return _load_classifier(folder, options)
    return _load_encoder(folder, options, model_type, patches=math.prod(spec.grid))


def _model_type(variant: Variant) -> str:
    parts = tuple(part for part in OPTIONAL_PARTS if getattr(variant, part))
    if parts not in MODEL_TYPE_BY_PARTS:
        raise UserError(f"transformers has no ViT with {variant.options()}. Export --to timm.")
    model_type = MODEL_TYPE_BY_PARTS[parts]
    if model_type == "vit" and variant.family == "vit_mae":
        return "vit_mae"
    return model_type


def _table_grid(spec: EncoderSpec, model_type: str) -> Grid:
    """Returns the grid of the exported position table, which is the input's or its own."""
    antialiases = model_type == "dinov2_with_registers"
    if model_type in DINOV2_TYPES and antialiases == spec.variant.antialias:
        return spec.position_grid  # it resizes the table as the encoder does
    rows, columns = spec.grid
    if rows != columns and model_type != "vit":
        return spec.position_grid  # only ViT holds a table that is not square
    return spec.grid


# The encoder.


def _encoder_config(spec: EncoderSpec, model_type: str, table_grid: Grid) -> dict[str, Any]:
    height, width = (side * spec.patch_size for side in table_grid)
    config = {
        "model_type": f"{model_type}_vision_model" if model_type in VISION_TOWERS else model_type,
        "architectures": [MODEL_TYPES[model_type].architecture],
        "cmtmae_family": spec.variant.family,
        "image_size": height if height == width else (height, width),
        "patch_size": spec.patch_size,
        "num_channels": spec.channels,
        "hidden_size": spec.width,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.heads,
        "intermediate_size": spec.mlp_width,
        "hidden_act": HIDDEN_ACTS[spec.variant.activation][0],
        "layer_norm_eps": spec.variant.eps,
    }
    if model_type in DINOV2_TYPES:
        if spec.mlp_width % spec.width:
            raise UserError("transformers' DINOv2 needs a whole MLP ratio. Export --to timm.")
        config["mlp_ratio"] = spec.mlp_width // spec.width
    if model_type == "dinov2_with_registers":
        config["num_register_tokens"] = spec.variant.registers
    elif model_type == "vit_mae":
        config["mask_ratio"] = 0.0
    elif model_type == "siglip":
        config["vision_use_head"] = False
    return config


def _encoder_state(state: keys.State, model_type: str, width: int) -> keys.State:
    """Takes tensors from timm's names and shapes to transformers'."""
    layout = MODEL_TYPES[model_type]
    if model_type in VISION_TOWERS:
        state["pos_embed"] = state["pos_embed"][0]
    if model_type == "clip":
        state["cls_token"] = state["cls_token"].flatten()
    state = keys.from_timm(keys.split_qkv(state), layout.names)
    if model_type in VISION_TOWERS:
        return {layout.prefix + name: tensor for name, tensor in state.items()}

    # Left out, these would be random at every load.
    if model_type == "vit":
        state["pooler.dense.weight"] = torch.eye(width)
        state["pooler.dense.bias"] = torch.zeros(width)
    if model_type in DINOV2_TYPES:
        state["embeddings.mask_token"] = torch.zeros(1, width)
    return state


def _load_encoder(folder: Path, options: dict[str, Any], model_type: str, patches: int) -> Forward:
    from transformers import AutoModel

    model = AutoModel.from_pretrained(folder)

    def normed_tokens(images: Tensor) -> Tensor:
        if model_type == "vit_mae":  # it sorts the patches by their noise
            noise = torch.arange(patches).expand(len(images), -1)
            return model(images, noise=noise, **options).last_hidden_state
        tokens = model(images, **options).last_hidden_state
        if model_type == "clip":  # it norms only the class token
            return getattr(model, "vision_model", model).post_layernorm(tokens)
        return tokens

    return normed_tokens


# A classifier on it.


def _classifier_config(config: dict[str, Any], head: Classifier, model_type: str) -> dict[str, Any]:
    if head.pooling not in CLASSIFIER_POOLINGS.get(model_type, ()):
        raise UserError(
            f"transformers' classifier for {model_type} pools its tokens in another way than this "
            "one. Export --to timm or onnx."
        )
    if model_type in VISION_TOWERS:
        config = {
            "model_type": model_type,
            "cmtmae_family": config["cmtmae_family"],
            "vision_config": config,
        }
    class_name = MODEL_TYPES[model_type].architecture.removesuffix("Model").removesuffix("Vision")
    config = config | {"architectures": [f"{class_name}ForImageClassification"]}
    config |= labels_config(head.classes)
    if head.is_multi_label:
        config["problem_type"] = "multi_label_classification"
    return config


def _classifier_state(state: keys.State, head: Classifier, model_type: str) -> keys.State:
    weight = head.weight
    if model_type in DINOV2_TYPES:  # it reads the class token and the mean, side by side
        unread = torch.zeros_like(weight)
        halves = [weight, unread] if head.pooling == "token" else [unread, weight]
        weight = torch.cat(halves, dim=1)
    prefix = MODEL_TYPES[model_type].prefix  # a vision tower's names have it already
    encoder = keys.not_under("pooler.", state)
    state = {prefix + name.removeprefix(prefix): tensor for name, tensor in encoder.items()}
    return state | {"classifier.weight": weight, "classifier.bias": head.bias}


def _load_classifier(folder: Path, options: dict[str, Any]) -> Forward:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(folder)
    return lambda images: model(images, **options).logits


# The input of either.


def write_preprocessing(spec: EncoderSpec, folder: Path, crop_share: float | None) -> None:
    """Writes the config of an image processor that takes a centre crop, or else the whole photo."""
    height, width = spec.image_size
    share = crop_share or 1
    if crop_share and height == width:
        size = {"shortest_edge": round(height / share)}
    else:
        size = {"height": round(height / share), "width": round(width / share)}
    config = {
        "image_processor_type": "BitImageProcessor",
        "size": size,
        "resample": int(Image.Resampling.BICUBIC),
        "do_center_crop": bool(crop_share),
        "crop_size": {"height": height, "width": width},
        "do_convert_rgb": spec.channels == 3,
        "rescale_factor": 1 / 255,
        "image_mean": spec.mean,
        "image_std": spec.std,
    }
    write_json(folder / "preprocessor_config.json", config)
