"""Other ViTs as teachers: timm's, and ViT or DINOv2 in transformers' format."""

import json
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from mmpretrain.registry import MODELS
from safetensors.torch import load_file
from torch import nn

from cmtmae_mm.errors import UserError, check_choice, first_line
from cmtmae_mm.models.teachers.base import Source, Teacher
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.strict import load_strictly

KEY_TABLES = {
    "vit": keys.TRANSFORMERS_VIT,
    "dinov2": keys.TRANSFORMERS_DINOV2,
    "dinov2_with_registers": keys.TRANSFORMERS_DINOV2,
}
_NOT_TOWER = ("classifier.", "pooler.", "embeddings.mask_token")


@MODELS.register_module()
class ViTTeacher(Teacher):
    """
    Args:
        name: A timm model (`vit_small_patch16_224.dino`), or a hub repository or a folder in
            timm's or transformers' format (`facebook/dinov2-small`).
    """

    def __init__(self, grid: Grid, name: str, features: str = "norm") -> None:
        try:
            source = _load(name.removeprefix("hf-hub:").removeprefix("local-dir:"))
        except UserError:
            raise
        except Exception as error:  # the hub's, timm's and the parsers' errors share no base
            raise UserError(
                f"Could not load the teacher {name}: {first_line(error)}.\n"
                "Check the network and the name (like facebook/dinov2-small), or give a folder."
            ) from error
        super().__init__(name, source, grid, features)


def _load(name: str) -> Source:
    is_folder = Path(name).is_dir()
    if not is_folder and "/" not in name:
        return _from_timm(name)
    config = json.loads(_file(name, "config.json").read_bytes())
    if "model_type" in config:
        return _from_transformers(name, config)
    return _from_timm(f"local-dir:{name}" if is_folder else f"hf-hub:{name}")


def _file(name: str, filename: str) -> Path:
    return Path(name, filename) if Path(name).is_dir() else Path(hf_hub_download(name, filename))


def _from_timm(name: str) -> Source:
    import timm
    from timm.models.vision_transformer import Block, VisionTransformer

    tower = timm.create_model(name, pretrained=True, num_classes=0)
    if not (
        type(tower) is VisionTransformer
        and tower.cls_token is not None
        and tower.pos_embed is not None
        and type(last := tower.blocks[-1]) is Block
        and {name for name, _ in last.attn.named_parameters()} <= _PLAIN_ATTENTION
    ):
        raise UserError(f"{name} is not a plain ViT with a class token, which a teacher must be.")
    inputs = tower.pretrained_cfg
    # timm builds OpenAI's CLIP with plain GELU, and only notes that it should not.
    release = f"{inputs.get('architecture')}.{inputs.get('tag')}"
    known = release in timm.list_pretrained() and timm.get_pretrained_cfg(release).notes
    if "quickgelu" in str(known).lower():
        for block in tower.blocks:
            block.mlp.act = timm.layers.get_act_layer("quick_gelu")()
    return Source(tower, inputs["mean"], inputs["std"], antialias=True)


_PLAIN_ATTENTION = {
    f"{layer}.{kind}"
    for layer in ("qkv", "proj", "q_norm", "k_norm")
    for kind in ("weight", "bias")
}


def _from_transformers(name: str, config: dict) -> Source:
    from timm.models.vision_transformer import VisionTransformer

    kind, width = config["model_type"], config["hidden_size"]
    check_choice(f"The model type of {name}", kind, KEY_TABLES)
    check_choice(f"The activation of {name}", config["hidden_act"], ["gelu"])
    state = load_file(_file(name, "model.safetensors"))
    state = keys.under(f"{kind}.", state) or state
    state = {key: tensor for key, tensor in state.items() if not key.startswith(_NOT_TOWER)}
    state = keys.fuse_qkv(keys.to_timm(state, KEY_TABLES[kind]))
    registers = config.get("num_register_tokens", 0)
    if registers:  # they have no positions, which in timm's layout are rows of zeros
        table = state["pos_embed"]
        zeros = table.new_zeros(1, registers, width)
        state["pos_embed"] = torch.cat([table[:, :1], zeros, table[:, 1:]], dim=1)
    mlp_width = config["intermediate_size"] if kind == "vit" else width * config["mlp_ratio"]
    tower = VisionTransformer(
        img_size=config["image_size"],
        patch_size=config["patch_size"],
        num_classes=0,
        embed_dim=width,
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=keys.timm_mlp_ratio(width, mlp_width),
        qkv_bias=config.get("qkv_bias", True),
        init_values=None if kind == "vit" else 1.0,
        reg_tokens=registers,
        norm_layer=partial(nn.LayerNorm, eps=config["layer_norm_eps"]),
        weight_init="skip",
    )
    load_strictly(tower, state, name)
    inputs = json.loads(_file(name, "preprocessor_config.json").read_bytes())
    antialias = kind == "dinov2_with_registers"
    return Source(tower, inputs["image_mean"], inputs["image_std"], antialias)
