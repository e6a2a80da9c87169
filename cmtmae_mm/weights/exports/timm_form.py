"""Writes a folder that `timm.create_model("local-dir:FOLDER")` loads."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.exports.common import Classifier, Forward, timm_state, write_model_folder
from cmtmae_mm.weights.spec import EncoderSpec

# A config cannot give an epsilon, so it names the architecture that has the nearest. Its
# `model_args` override all the rest.
ARCHITECTURE_BY_EPS = {1e-6: "vit_base_patch16_224", 1e-5: "vit_base_patch16_clip_224"}


def write_timm(encoder: Any, folder: Path, head: Classifier | None = None) -> Forward:
    """Writes an `Encoder`, or a classifier on it, and loads it back."""
    spec = encoder.spec
    config = _vit_config(spec, head.crop_share if head else spec.crop_share)
    state = timm_state(encoder, spec.grid)
    if spec.variant.registers:  # timm gives them rows in the table
        class_tokens = int(spec.variant.class_token)
        class_rows, patch_rows = state["pos_embed"].tensor_split([class_tokens], dim=1)
        register_rows = torch.zeros_like(state["reg_token"])
        state["pos_embed"] = torch.cat([class_rows, register_rows, patch_rows], dim=1)
    if head:
        _add_head(head, config, state)
    model = _write_and_load(folder, config, state)
    return model if head else model.forward_features


def _vit_config(spec: EncoderSpec, crop_share: float | None) -> dict[str, Any]:
    variant = spec.variant
    model_args = {
        "img_size": spec.image_size,
        "in_chans": spec.channels,
        "patch_size": spec.patch_size,
        "embed_dim": spec.width,
        "depth": spec.depth,
        "num_heads": spec.heads,
        "mlp_ratio": keys.timm_mlp_ratio(spec.width, spec.mlp_width),
        "reg_tokens": variant.registers,
        "init_values": 1.0 if variant.layer_scale else None,
        "pre_norm": variant.pre_norm,
        "act_layer": variant.activation,
    }
    if not variant.class_token:
        model_args |= {"class_token": False, "global_pool": "avg", "fc_norm": False}
    nearest_eps = min(ARCHITECTURE_BY_EPS, key=lambda eps: abs(eps - variant.eps))
    return {
        "architecture": ARCHITECTURE_BY_EPS[nearest_eps],
        "num_classes": 0,
        "cmtmae_family": variant.family,
        "model_args": model_args,
        "pretrained_cfg": {
            **_input_config(spec, crop_share),
            "fixed_input_size": True,
            "num_classes": 0,
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }


def _add_head(head: Classifier, config: dict[str, Any], state: keys.State) -> None:
    has_fc_norm = head.pooling == "mean_then_norm"
    config |= _class_config(head)
    config["pretrained_cfg"] |= _class_config(head)
    config["model_args"]["global_pool"] = "token" if head.pooling == "token" else "avg"
    config["model_args"]["fc_norm"] = has_fc_norm
    state["head.weight"] = head.weight
    state["head.bias"] = head.bias
    if has_fc_norm:
        state["fc_norm.weight"] = state.pop("norm.weight")
        state["fc_norm.bias"] = state.pop("norm.bias")


def backbone_to_timm(backbone: Any, folder: Path, head: Classifier) -> Forward:
    """Writes a classifier on one of timm's own architectures, and loads it back."""
    name = backbone.model_name
    model = backbone.build_network(len(head.classes))
    classifier = model.get_classifier()
    if not isinstance(classifier, nn.Linear | nn.Conv2d) or classifier.bias is None:
        raise UserError(f"timm's {name} does not end in one linear layer. Export --to onnx.")
    weight = head.weight.reshape(classifier.weight.shape)
    classifier.load_state_dict({"weight": weight, "bias": head.bias})

    built_cfg = model.pretrained_cfg
    model_args = backbone.model_arguments
    if built_cfg.get("fixed_input_size"):  # the size that its tables were made for
        model_args = {"img_size": built_cfg["input_size"][1:], **model_args}
    config = {
        "architecture": name,
        **_class_config(head),
        "model_args": model_args,
        "pretrained_cfg": {
            "first_conv": built_cfg.get("first_conv"),
            "classifier": built_cfg.get("classifier"),
            **_class_config(head),
            **_input_config(backbone.spec, head.crop_share),
        },
    }
    state = model.state_dict() | backbone.timm_model.state_dict()
    # safetensors refuses the tensors that CoaT's blocks share.
    copies = {key: tensor.contiguous().clone() for key, tensor in state.items()}
    return _write_and_load(folder, config, copies)


def _class_config(head: Classifier) -> dict[str, Any]:
    return {"num_classes": len(head.classes), "label_names": head.classes}


def _input_config(spec: EncoderSpec, crop_share: float | None) -> dict[str, Any]:
    return {
        "input_size": (spec.channels, *spec.image_size),
        "interpolation": "bicubic",
        "crop_pct": crop_share or 1.0,
        "crop_mode": "center" if crop_share else "squash",
        "mean": spec.mean,
        "std": spec.std,
    }


def _write_and_load(folder: Path, config: dict[str, Any], state: keys.State) -> Any:
    import timm

    channels = config["pretrained_cfg"]["input_size"][0]
    if channels != 3:  # timm would adapt a first layer that is named, as if it were for RGB
        del config["pretrained_cfg"]["first_conv"]
    write_model_folder(folder, config, state)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
