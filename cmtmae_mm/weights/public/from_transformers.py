"""Reads transformers' models. Only those that are not plain ViTs need transformers itself."""

import importlib.util
import math
from functools import partial
from typing import Any

import torch
from mmengine.utils import to_2tuple
from torch import nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.downloads import repository_file, repository_json
from cmtmae_mm.weights.public.model import PublicModel, recorded_family
from cmtmae_mm.weights.public.model_types import HIDDEN_ACTS, MODEL_TYPES
from cmtmae_mm.weights.strict import Uninitialised, load_strictly
from cmtmae_mm.weights.tensor_files import LIBRARY_WEIGHT_FILES, read_weights_file

_NOT_TOWER = ("classifier.", "pooler.", "embeddings.mask_token", "embeddings.position_ids")
_ACTIVATION_OF = {theirs: ours for ours, names in HIDDEN_ACTS.items() for theirs in names}


def read_transformers(name: str, config: dict[str, Any]) -> PublicModel:
    model_type = config["model_type"].removesuffix("_vision_model")
    vision_config = config.get("vision_config") or config
    if model_type in MODEL_TYPES:
        vision_config = MODEL_TYPES[model_type].defaults | vision_config
    is_plain_vit = (
        model_type in MODEL_TYPES
        and vision_config["hidden_act"] in _ACTIVATION_OF
        and not vision_config.get("use_swiglu_ffn")
    )
    if is_plain_vit:
        network = _load_into_timm(name, model_type, vision_config)
    else:
        network = _load_with_transformers(name, model_type)

    processor = _read_processor_config(name)
    mean, std = _normalisation(processor)
    return PublicModel(
        name=name,
        network=network,
        form="transformers",
        mean=mean,
        std=std,
        image_size=tuple(to_2tuple(_input_size(processor) or vision_config["image_size"])),
        antialias=model_type == "dinov2_with_registers",
        family=recorded_family(config, default=model_type),
    )


# The network.


def _load_with_transformers(name: str, model_type: str) -> nn.Module:
    if not importlib.util.find_spec("transformers"):
        raise UserError(f"{name} is a {model_type} model, which needs: pip install transformers")
    from transformers import AutoModel

    network = AutoModel.from_pretrained(name, trust_remote_code=False).float()
    return getattr(network, "vision_model", network)


def _load_into_timm(name: str, model_type: str, config: dict[str, Any]) -> nn.Module:
    from timm.models.vision_transformer import VisionTransformer

    state = _tower_in_timm_layout(_read_tensors(name), model_type)
    width = config["hidden_size"]
    with Uninitialised():
        network = VisionTransformer(
            img_size=config["image_size"],
            patch_size=config["patch_size"],
            num_classes=len(state.get("head.bias", ())),
            global_pool="map" if "attn_pool.latent" in state else "",
            embed_dim=width,
            depth=config["num_hidden_layers"],
            num_heads=config["num_attention_heads"],
            mlp_ratio=keys.timm_mlp_ratio(width, len(state["blocks.0.mlp.fc1.weight"])),
            qkv_bias=config["qkv_bias"],
            init_values=1.0 if model_type.startswith("dinov2") else None,
            class_token=model_type != "siglip",
            reg_tokens=state["reg_token"].shape[1] if "reg_token" in state else 0,
            pre_norm=model_type == "clip",
            norm_layer=partial(nn.LayerNorm, eps=config["layer_norm_eps"]),
            act_layer=_ACTIVATION_OF[config["hidden_act"]],
            weight_init="skip",
        )
    load_strictly(network, state, name)
    return network


def _read_tensors(name: str) -> keys.State:
    for filename in LIBRARY_WEIGHT_FILES:
        file = repository_file(name, filename)
        if file:
            return read_weights_file(file)
        index = repository_json(name, f"{filename}.index.json")
        if index is not None:
            return _read_shards(name, index)
    raise FileNotFoundError("found neither model.safetensors nor pytorch_model.bin")


def _read_shards(name: str, index: dict[str, Any]) -> keys.State:
    state: keys.State = {}
    for shard in sorted(set(index["weight_map"].values())):
        file = repository_file(name, shard)
        if file:  # a missing shard matters only if the vision tower has tensors in it
            state |= read_weights_file(file)
    return state


def _tower_in_timm_layout(whole: keys.State, model_type: str) -> keys.State:
    """Returns the vision tower's tensors under timm's names, and in its shapes."""
    layout = MODEL_TYPES[model_type]
    state = keys.not_under(_NOT_TOWER, keys.under(layout.prefix, whole) or whole)
    state = keys.fuse_qkv(keys.to_timm(state, layout.names))
    width = state["pos_embed"].shape[-1]
    for name in state.keys() & {"cls_token", "pos_embed"}:
        state[name] = state[name].view(1, -1, width)

    if "reg_token" in state:  # they have no positions, which in timm's layout are rows of zeros
        table = state["pos_embed"]
        register_rows = torch.zeros_like(state["reg_token"])
        state["pos_embed"] = torch.cat([table[:, :1], register_rows, table[:, 1:]], dim=1)
    if "visual_projection.weight" in whole:  # CLIP's
        projection = whole["visual_projection.weight"]
        state["head.weight"] = projection
        state["head.bias"] = torch.zeros(len(projection))
    for part in ("weight", "bias"):
        qkv = state.pop(f"attn_pool.attention.in_proj_{part}", None)  # SigLIP's pooling
        if qkv is not None:
            state[f"attn_pool.q.{part}"] = qkv[:width]
            state[f"attn_pool.kv.{part}"] = qkv[width:]
    return state


# Its input.


def _read_processor_config(name: str) -> dict[str, Any]:
    image_processor = repository_json(name, "preprocessor_config.json")
    if image_processor is not None:
        return image_processor
    processor = repository_json(name, "processor_config.json")
    if processor is not None:
        return processor["image_processor"]
    raise FileNotFoundError("found no preprocessor_config.json, which has the normalisation")


def _normalisation(processor: dict[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the mean and the deviation, of values from 0 to 1."""
    if processor.get("do_normalize", True):
        mean, std = processor["image_mean"], processor["image_std"]
    else:
        mean, std = (0, 0, 0), (1, 1, 1)
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = 255 * factor
    if not math.isclose(white, 1, rel_tol=1e-6):
        mean = [value / white for value in mean]
        std = [value / white for value in std]
    return tuple(mean), tuple(std)


def _input_size(processor: dict[str, Any]) -> int | tuple[int, int] | None:
    crop_size = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop_size or processor.get("size")
    if isinstance(size, dict):
        return size.get("shortest_edge") or (size["height"], size["width"])
    return size
