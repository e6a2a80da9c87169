"""transformers' models. Only those that are not plain ViTs need transformers itself."""

import importlib.util
import json
import math
from functools import partial
from typing import Any

import torch
from mmengine.utils import to_2tuple
from torch import nn

from cmtmae_mm import migrations
from cmtmae_mm.errors import UserError
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.downloads import repository_file
from cmtmae_mm.weights.public.model import PublicModel
from cmtmae_mm.weights.public.model_types import ACTIVATIONS, MODEL_TYPES
from cmtmae_mm.weights.strict import Uninitialised, load_strictly
from cmtmae_mm.weights.tensor_files import read_weights_file

_NOT_TOWER = ("classifier.", "pooler.", "embeddings.mask_token", "embeddings.position_ids")
_ACTIVATION_OF = {theirs: ours for ours, names in ACTIVATIONS.items() for theirs in names}


def read_transformers(name: str, config: dict[str, Any]) -> PublicModel:
    kind = config["model_type"].removesuffix("_vision_model")
    known = MODEL_TYPES.get(kind)
    vision = (known.defaults if known else {}) | (config.get("vision_config") or config)
    plain = known and vision["hidden_act"] in _ACTIVATION_OF and not vision.get("use_swiglu_ffn")
    network = _as_timm(name, kind, vision) if plain else _as_it_is(name, kind)
    mean, std, size = _preprocessing(name)
    family = config.get(
        "cmtmae_family", None if migrations.is_export_without_family(config) else kind
    )
    antialias = kind == "dinov2_with_registers"
    size = size or to_2tuple(vision["image_size"])
    return PublicModel(name, network, "transformers", mean, std, size, antialias, family)


def _preprocessing(name: str) -> tuple[tuple, tuple, tuple[int, int] | None]:
    """The mean, the deviation and the input size."""
    if file := repository_file(name, "preprocessor_config.json"):
        inputs = json.loads(file.read_bytes())
    elif file := repository_file(name, "processor_config.json"):
        inputs = json.loads(file.read_bytes())["image_processor"]
    else:
        raise FileNotFoundError("found no preprocessor_config.json, which has the normalisation")
    size = (inputs.get("do_center_crop", True) and inputs.get("crop_size")) or inputs.get("size")
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    normalised = inputs.get("do_normalize", True)
    mean, std = (inputs["image_mean"], inputs["image_std"]) if normalised else ([0] * 3, [1] * 3)
    factor = inputs.get("rescale_factor", 1 / 255) if inputs.get("do_rescale", True) else 1
    if not math.isclose(peak := 255 * factor, 1, rel_tol=1e-6):
        mean, std = ([value / peak for value in values] for values in (mean, std))
    return tuple(mean), tuple(std), tuple(to_2tuple(size)) if size else None


def _tensors(name: str) -> keys.State:
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if file := repository_file(name, filename):
            return read_weights_file(file)
        if index := repository_file(name, f"{filename}.index.json"):
            shards = sorted({*json.loads(index.read_bytes())["weight_map"].values()})
            files = filter(None, (repository_file(name, shard) for shard in shards))
            return {key: value for file in files for key, value in read_weights_file(file).items()}
    raise FileNotFoundError("found neither model.safetensors nor pytorch_model.bin")


def _as_timm(name: str, kind: str, config: dict[str, Any]) -> nn.Module:
    from timm.models.vision_transformer import VisionTransformer

    state, width = _timm_state(_tensors(name), kind), config["hidden_size"]
    pooled = "attn_pool.latent" in state
    build = partial(
        VisionTransformer,
        img_size=config["image_size"],
        patch_size=config["patch_size"],
        num_classes=len(state.get("head.bias", ())),
        global_pool="map" if pooled else "",
        embed_dim=width,
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=keys.timm_mlp_ratio(width, len(state["blocks.0.mlp.fc1.weight"])),
        qkv_bias=config["qkv_bias"],
        init_values=1.0 if kind.startswith("dinov2") else None,
        class_token=kind != "siglip",
        reg_tokens=state["reg_token"].shape[1] if "reg_token" in state else 0,
        pre_norm=kind == "clip",
        norm_layer=partial(nn.LayerNorm, eps=config["layer_norm_eps"]),
        act_layer=_ACTIVATION_OF[config["hidden_act"]],
        weight_init="skip",
    )
    with Uninitialised():
        network = build()
    load_strictly(network, state, name)
    return network


def _timm_state(whole: keys.State, kind: str) -> keys.State:
    state = keys.under(MODEL_TYPES[kind].prefix, whole) or whole
    state = {key: tensor for key, tensor in state.items() if not key.startswith(_NOT_TOWER)}
    state = keys.fuse_qkv(keys.to_timm(state, MODEL_TYPES[kind].names))
    width = state["pos_embed"].shape[-1]
    for key in state.keys() & {"cls_token", "pos_embed"}:
        state[key] = state[key].view(1, -1, width)
    if "reg_token" in state:  # they have no positions, which in timm's layout are rows of zeros
        table, zeros = state["pos_embed"], torch.zeros_like(state["reg_token"])
        state["pos_embed"] = torch.cat([table[:, :1], zeros, table[:, 1:]], dim=1)
    if (projection := whole.get("visual_projection.weight")) is not None:
        state |= {"head.weight": projection, "head.bias": torch.zeros(len(projection))}
    for part in ("weight", "bias"):
        if (joined := state.pop(f"attn_pool.attention.in_proj_{part}", None)) is not None:
            state[f"attn_pool.q.{part}"], state[f"attn_pool.kv.{part}"] = joined.tensor_split(
                [width]
            )
    return state


def _as_it_is(name: str, kind: str) -> nn.Module:
    if not importlib.util.find_spec("transformers"):
        raise UserError(f"{name} is a {kind} model, which needs: pip install transformers")
    from transformers import AutoModel

    network = AutoModel.from_pretrained(name, trust_remote_code=False).float()
    return getattr(network, "vision_model", network)
