"""CLIP's vision tower, loaded by open_clip."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import nn

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.models.teachers.base import Source, Teacher
from cmtmae_mm.weights.keys import timm_mlp_ratio
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.strict import load_strictly

QUICK_GELU_SLOPE = 1.702
SCHEMES = ("hf-hub:", "local-dir:")


@MODELS.register_module()
class CLIPTeacher(Teacher):
    """
    Args:
        model_name: open_clip's architecture, for a tag or a file.
        pretrained: A tag, `hf-hub:REPO`, `local-dir:FOLDER`, a folder or a file.
        quick_gelu: The activation. None follows the tag, the folder's config or a `-quickgelu`
            architecture; a bare file does not say, so it needs one of the two.
    """

    def __init__(
        self,
        grid: Grid,
        model_name: str = "ViT-B-16-quickgelu",
        pretrained: str = "openai",
        quick_gelu: bool | None = None,
        features: str = "projection",
    ) -> None:
        if Path(pretrained).is_dir():
            pretrained = f"local-dir:{pretrained}"
        name = pretrained if pretrained.startswith(SCHEMES) else f"{model_name}:{pretrained}"
        visual = _load_visual(name, model_name, pretrained, quick_gelu)
        inputs = visual.preprocess_cfg
        source = Source(_as_timm(visual, name), inputs["mean"], inputs["std"], antialias=True)
        super().__init__(name, source, grid, features)


def _load_visual(name: str, model_name: str, pretrained: str, quick_gelu: bool | None) -> Any:
    import open_clip  # slow to import, and only this teacher needs it

    options: dict[str, Any] = {"model_name": model_name, "pretrained": pretrained}
    if pretrained.startswith(SCHEMES):
        options = {"model_name": pretrained}
    elif tag := open_clip.get_pretrained_cfg(model_name, pretrained):
        quick_gelu = tag.get("quick_gelu", False) if quick_gelu is None else quick_gelu
    elif Path(pretrained).is_file() and quick_gelu is None and "quickgelu" not in model_name:
        raise UserError(
            f"{pretrained} does not say which activation it was trained with. For OpenAI's "
            f"weights use {model_name}-quickgelu; otherwise set target_generator.quick_gelu=False."
        )
    if quick_gelu is not None:
        options["quick_gelu"] = quick_gelu
    logging.getLogger("open_clip.factory").setLevel(logging.CRITICAL)  # it logs what it raises
    try:
        return open_clip.create_model(**options, require_pretrained=True).visual
    except Exception as error:  # open_clip passes on whatever the hub or torch raised
        raise UserError(
            f"Could not load the CLIP teacher {name}: {first_line(error)}.\n"
            "Check the name and the network, or give a downloaded copy as local-dir:FOLDER."
        ) from error


def _as_timm(visual: Any, name: str) -> nn.Module:
    from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn

    if not hasattr(visual, "class_embedding") or visual.attn_pool is not None:
        raise UserError(f"{name} is not a plain ViT with a class token, which a teacher must be.")
    blocks, width = visual.transformer.resblocks, len(visual.class_embedding)
    quick_gelu = type(blocks[0].mlp.gelu).__name__ == "QuickGELU"
    tower = VisionTransformer(
        img_size=visual.image_size,
        patch_size=visual.patch_size,
        num_classes=visual.output_dim,
        embed_dim=width,
        depth=len(blocks),
        num_heads=blocks[0].attn.num_heads,
        mlp_ratio=timm_mlp_ratio(width, blocks[0].mlp.c_fc.out_features),
        pre_norm=True,
        norm_layer=partial(nn.LayerNorm, eps=visual.ln_post.eps),
        act_layer=partial(nn.SiLU, inplace=True) if quick_gelu else lambda: blocks[0].mlp.gelu,
        weight_init="skip",
    )
    state = checkpoint_filter_fn(visual.state_dict(prefix="visual."), tower)
    load_strictly(tower, state, name)
    if quick_gelu:  # x * sigmoid(s * x) = SiLU(s * x) / s: one kernel, with s moved into the MLP
        with torch.no_grad():
            for block in tower.blocks:
                block.mlp.fc1.weight *= QUICK_GELU_SLOPE
                block.mlp.fc1.bias *= QUICK_GELU_SLOPE
                block.mlp.fc2.weight /= QUICK_GELU_SLOPE
    return tower
