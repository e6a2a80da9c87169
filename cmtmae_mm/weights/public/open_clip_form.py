"""The vision towers of open_clip."""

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
from cmtmae_mm.weights.public.model import PublicModel
from cmtmae_mm.weights.public.timm_form import family_of
from cmtmae_mm.weights.strict import load_strictly
from cmtmae_mm.weights.tensor_files import refuse_torchscript

OPEN_CLIP_CONFIG = "open_clip_config.json"
SCHEMES = ("hf-hub:", "local-dir:")


def read_open_clip(
    architecture: str | None,
    weights: str,
    quick_gelu: bool | None = None,
    statistics: tuple[Sequence[float], Sequence[float]] | None = None,
) -> PublicModel:
    """`weights` is a tag, a file, `hf-hub:REPO` or `local-dir:FOLDER`."""
    import open_clip

    name, options = weights, dict[str, Any](model_name=weights)
    if not weights.startswith(SCHEMES):
        architecture = (architecture or "ViT-B-16").replace("/", "-")
        name = f"{architecture}:{weights}"
        options = {"model_name": architecture, "pretrained": weights}
        if tag := open_clip.get_pretrained_cfg(architecture, weights):
            quick_gelu = tag.get("quick_gelu", False) if quick_gelu is None else quick_gelu
        elif Path(weights).is_file():
            quick_gelu, statistics = _describe(Path(weights), architecture, quick_gelu, statistics)
    if quick_gelu is not None:
        # Without the second, it warns of a mismatch that the first has removed.
        options |= {"quick_gelu": quick_gelu, "force_quick_gelu": quick_gelu}
    logging.getLogger("open_clip.factory").setLevel(logging.CRITICAL)  # it logs what it raises
    visual = open_clip.create_model(**options, require_pretrained=True).visual
    mean, std = statistics or (visual.preprocess_cfg["mean"], visual.preprocess_cfg["std"])
    network = getattr(visual, "trunk", None) or _as_timm(visual, name)
    size = tuple(visual.image_size)
    return PublicModel(
        name, network, "open_clip", tuple(mean), tuple(std), size, True, family_of(network)
    )


def _describe(file: Path, architecture: str, quick_gelu: bool | None, statistics: Any) -> tuple:
    """A file's activation and normalisation: as given, or from the config that came with it."""
    refuse_torchscript(file)
    if quick_gelu is None and "quickgelu" in architecture:
        quick_gelu = True
    if (beside := file.with_name(OPEN_CLIP_CONFIG)).is_file():
        config = json.loads(beside.read_bytes())
        inputs = config.get("preprocess_cfg", {})
        if quick_gelu is None:
            quick_gelu = config["model_cfg"].get("quick_gelu", False)
        if statistics is None and "mean" in inputs:
            statistics = inputs["mean"], inputs["std"]
    elif quick_gelu is None:
        raise UserError(
            f"{file} does not say which activation it was trained with. For OpenAI's weights use "
            f"{architecture}-quickgelu; otherwise give the model's whole folder, or set "
            "target_generator.quick_gelu=False."
        )
    elif statistics is None:
        warn(
            f"{file} does not say how its input is normalised, so OpenAI's mean and deviation are "
            "used. For others give the model's whole folder, or target_generator.mean and .std."
        )
    return quick_gelu, statistics


def _as_timm(visual: Any, name: str) -> nn.Module:
    from timm.layers import get_act_layer
    from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn

    if not hasattr(visual, "class_embedding") or visual.attn_pool is not None:
        raise UserError(f"{name} is not a plain ViT, nor one of timm's; no other tower is read.")
    blocks, width = visual.transformer.resblocks, len(visual.class_embedding)
    activation = blocks[0].mlp.gelu
    if type(activation).__name__ == "QuickGELU":
        activation = get_act_layer("quick_gelu")()
    network = VisionTransformer(
        img_size=visual.image_size,
        patch_size=visual.patch_size,
        num_classes=visual.output_dim,
        embed_dim=width,
        depth=len(blocks),
        num_heads=blocks[0].attn.num_heads,
        mlp_ratio=timm_mlp_ratio(width, blocks[0].mlp.c_fc.out_features),
        pre_norm=True,
        norm_layer=partial(nn.LayerNorm, eps=visual.ln_post.eps),
        act_layer=lambda: activation,
        weight_init="skip",
    )
    load_strictly(network, checkpoint_filter_fn(visual.state_dict(prefix="visual."), network), name)
    return network
