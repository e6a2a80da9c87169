"""Reads the vision towers of open_clip."""

import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights.keys import timm_mlp_ratio
from cmtmae_mm.weights.public.from_timm import nearest_family
from cmtmae_mm.weights.public.model import PublicModel
from cmtmae_mm.weights.strict import load_strictly
from cmtmae_mm.weights.tensor_files import refuse_torchscript

OPEN_CLIP_CONFIG = "open_clip_config.json"
SCHEMES = ("hf-hub:", "local-dir:")

MeanAndStd = tuple[Sequence[float], Sequence[float]]


def read_open_clip(
    architecture: str | None,
    weights: str,
    quick_gelu: bool | None = None,
    statistics: MeanAndStd | None = None,
) -> PublicModel:
    """Reads a vision tower.

    Args:
        architecture: open_clip's name for it, which a tag or a file needs; by default ViT-B-16.
        weights: A tag, a file, `hf-hub:REPO` or `local-dir:FOLDER`.
        quick_gelu, statistics: The activation and the normalisation. None follows the weights.
    """
    import open_clip

    options: dict[str, Any]
    if weights.startswith(SCHEMES):
        name = weights
        options = {"model_name": weights}
    else:
        architecture = (architecture or "ViT-B-16").replace("/", "-")
        name = f"{architecture}:{weights}"
        options = {"model_name": architecture, "pretrained": weights}
        tag = open_clip.get_pretrained_cfg(architecture, weights)
        if tag and quick_gelu is None:
            quick_gelu = tag.get("quick_gelu", False)
        if not tag and Path(weights).is_file():
            file = Path(weights)
            quick_gelu, statistics = _settings_of_file(file, architecture, quick_gelu, statistics)
    if quick_gelu is not None:
        # Without the second, it warns of a mismatch that the first has removed.
        options |= {"quick_gelu": quick_gelu, "force_quick_gelu": quick_gelu}

    logging.getLogger("open_clip.factory").setLevel(logging.CRITICAL)  # it logs what it raises
    tower = open_clip.create_model(**options, require_pretrained=True).visual
    mean, std = statistics or (tower.preprocess_cfg["mean"], tower.preprocess_cfg["std"])
    network = getattr(tower, "trunk", None) or _copy_into_timm(tower, name)  # a trunk is timm's
    return PublicModel(
        name=name,
        network=network,
        form="open_clip",
        mean=tuple(mean),
        std=tuple(std),
        image_size=tuple(tower.image_size),
        antialias=True,
        family=nearest_family(network),
    )


def _settings_of_file(
    file: Path, architecture: str, quick_gelu: bool | None, statistics: MeanAndStd | None
) -> tuple[bool, MeanAndStd | None]:
    """Fills in the activation and the normalisation from the config that came with a file."""
    refuse_torchscript(file)
    if quick_gelu is None and "quickgelu" in architecture:
        quick_gelu = True

    config_file = file.with_name(OPEN_CLIP_CONFIG)
    if config_file.is_file():
        config = json.loads(config_file.read_bytes())
        if quick_gelu is None:
            quick_gelu = config["model_cfg"].get("quick_gelu", False)
        preprocessing = config.get("preprocess_cfg", {})
        if statistics is None and "mean" in preprocessing:
            statistics = preprocessing["mean"], preprocessing["std"]
        return quick_gelu, statistics

    if quick_gelu is None:
        raise UserError(
            f"{file} does not say which activation it was trained with. For OpenAI's weights use "
            f"{architecture}-quickgelu; otherwise give the model's whole folder, or set "
            "target_generator.quick_gelu=False."
        )
    if statistics is None:
        warn(
            f"{file} does not say how its input is normalised, so OpenAI's mean and deviation are "
            "used. For others give the model's whole folder, or target_generator.mean and .std."
        )
    return quick_gelu, statistics


def _copy_into_timm(tower: Any, name: str) -> nn.Module:
    from timm.layers import get_act_layer
    from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn

    if not hasattr(tower, "class_embedding") or tower.attn_pool is not None:
        raise UserError(f"{name} is not a plain ViT, nor one of timm's; no other tower is read.")
    blocks = tower.transformer.resblocks
    width = len(tower.class_embedding)
    activation = blocks[0].mlp.gelu
    if type(activation).__name__ == "QuickGELU":
        activation = get_act_layer("quick_gelu")()
    network = VisionTransformer(
        img_size=tower.image_size,
        patch_size=tower.patch_size,
        num_classes=tower.output_dim,
        embed_dim=width,
        depth=len(blocks),
        num_heads=blocks[0].attn.num_heads,
        mlp_ratio=timm_mlp_ratio(width, blocks[0].mlp.c_fc.out_features),
        pre_norm=True,
        norm_layer=partial(nn.LayerNorm, eps=tower.ln_post.eps),
        act_layer=lambda: activation,
        weight_init="skip",
    )
    state = checkpoint_filter_fn(tower.state_dict(prefix="visual."), network)
    load_strictly(network, state, name)
    return network
