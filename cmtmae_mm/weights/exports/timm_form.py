"""A folder that `timm.create_model("local-dir:FOLDER")` loads."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.exports.common import (
    Classifier,
    Forward,
    timm_state,
    write_json,
    write_tensors,
)
from cmtmae_mm.weights.spec import EncoderSpec, Variant

# A config cannot give an epsilon, so it names an architecture that has the nearest. Its
# `model_args` override all the rest.
ARCHITECTURES = {1e-6: "vit_base_patch16_224", 1e-5: "vit_base_patch16_clip_224"}


def to_timm(encoder: Any, folder: Path, head: Classifier | None = None) -> Forward:
    spec, variant = encoder.spec, encoder.spec.variant
    config: dict[str, Any] = {
        "architecture": ARCHITECTURES[min(ARCHITECTURES, key=lambda eps: abs(eps - variant.eps))],
        "num_classes": 0,
        "cmtmae_family": variant.family,
        "model_args": {
            "img_size": spec.image_size,
            "in_chans": spec.channels,
            "patch_size": spec.patch_size,
            "embed_dim": spec.width,
            "depth": spec.depth,
            "num_heads": spec.heads,
            "mlp_ratio": keys.timm_mlp_ratio(spec.width, spec.mlp_width),
            **_variant_arguments(variant),
        },
        "pretrained_cfg": {
            **inputs_config(spec, (head or spec).crop_share),
            "fixed_input_size": True,
            "num_classes": 0,
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }
    state = timm_state(encoder, spec.grid)
    if variant.registers:  # timm gives them rows in the table
        first, patches = state["pos_embed"].tensor_split([int(variant.class_token)], dim=1)
        state["pos_embed"] = torch.cat([first, torch.zeros_like(state["reg_token"]), patches], 1)
    if head:
        _add_head(head, config, state)
    model = _saved(folder, config, state)
    return model if head else model.forward_features


def backbone_to_timm(backbone: Any, folder: Path, head: Classifier) -> Forward:
    """A classifier on one of timm's own architectures."""
    spec, name = backbone.spec, backbone.model_name
    labels = {"num_classes": len(head.classes), "label_names": head.classes}
    model = backbone.build_network(len(head.classes))
    classifier = model.get_classifier()
    if not isinstance(classifier, nn.Linear | nn.Conv2d) or classifier.bias is None:
        raise UserError(f"timm's {name} does not end in one linear layer. Export --to onnx.")
    weight = head.weight.reshape(classifier.weight.shape)
    classifier.load_state_dict({"weight": weight, "bias": head.bias})
    known = {key: model.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}
    arguments = backbone.model_arguments
    if model.pretrained_cfg.get("fixed_input_size"):  # the size that its tables were made for
        arguments = {"img_size": model.pretrained_cfg["input_size"][1:], **arguments}
    config = {"architecture": name, **labels, "model_args": arguments}
    config["pretrained_cfg"] = known | labels | inputs_config(spec, head.crop_share)
    state = model.state_dict() | backbone.timm_model.state_dict()
    # safetensors refuses the tensors that CoaT's blocks share.
    copies = {key: tensor.contiguous().clone() for key, tensor in state.items()}
    return _saved(folder, config, copies)


def inputs_config(spec: EncoderSpec, crop_share: float | None) -> dict[str, Any]:
    return {
        "input_size": (spec.channels, *spec.image_size),
        "interpolation": "bicubic",
        "crop_pct": crop_share or 1.0,
        "crop_mode": "center" if crop_share else "squash",
        "mean": spec.mean,
        "std": spec.std,
    }


def _saved(folder: Path, config: dict[str, Any], state: keys.State) -> Any:
    """The model, loaded back."""
    import timm

    if config["pretrained_cfg"]["input_size"][0] != 3:  # or timm would adapt it as if it were RGB
        del config["pretrained_cfg"]["first_conv"]
    write_json(folder / "config.json", config)
    write_tensors(folder, state)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _add_head(head: Classifier, config: dict[str, Any], state: keys.State) -> None:
    labels = {"num_classes": len(head.classes), "label_names": head.classes}
    pooling, norm_last = (
        "token" if head.pooling == "token" else "avg",
        head.pooling == "mean_then_norm",
    )
    config |= labels
    config["pretrained_cfg"] |= labels
    config["model_args"] |= {"global_pool": pooling, "fc_norm": norm_last}
    state |= {"head.weight": head.weight, "head.bias": head.bias}
    if norm_last:
        state |= {f"fc_norm.{part}": state.pop(f"norm.{part}") for part in ("weight", "bias")}


def _variant_arguments(variant: Variant) -> dict[str, Any]:
    arguments = {
        "reg_tokens": variant.registers,
        "init_values": 1.0 if variant.layer_scale else None,
        "pre_norm": variant.pre_norm,
        "act_layer": variant.activation,
    }
    pooling = {"class_token": False, "global_pool": "avg", "fc_norm": False}
    return arguments | ({} if variant.class_token else pooling)
