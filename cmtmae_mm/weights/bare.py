"""Another project's file of tensors: the architecture is read from their shapes."""

import json
import math
from dataclasses import replace
from pathlib import Path

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.spec import USUAL_HEAD_WIDTH, EncoderSpec, EncoderWeights, Variant

_NOT_ENCODER = ("head.", "decoder_", "mask_token")


def from_bare_state(state: keys.State, path: Path) -> EncoderWeights:
    """A plain ViT under mmpretrain's or timm's names."""
    state = keys.from_timm(state, keys.MMPRETRAIN)
    state = {name: tensor for name, tensor in state.items() if not name.startswith(_NOT_ENCODER)}
    try:
        width, _, patch_size, _ = state["patch_embed.projection.weight"].shape
        patches = state["pos_embed"].shape[1] - 1
        mlp_width = len(state["layers.0.ffn.layers.0.0.weight"])
    except KeyError as missing:
        raise UserError(
            f"{path} holds no ViT encoder: it lacks {missing}. Give a file of cmtmae_mm, or a "
            "public model's hub name or whole folder."
        ) from None
    depth = 1 + max(int(name.split(".")[1]) for name in state if name.startswith("layers."))
    side = math.isqrt(patches)
    spec = EncoderSpec(
        width, depth, None, mlp_width, patch_size, (side, side), variant=Variant(family="vit")
    )
    spec = _with_timm_config(spec, path)
    if math.prod(spec.grid) != patches:
        raise UserError(
            f"{path} has {patches} patch positions, which fit no known grid. Give the model's "
            "hub name or whole folder, whose config describes it."
        )
    return EncoderWeights(spec, state)


def _with_timm_config(spec: EncoderSpec, path: Path) -> EncoderSpec:
    """timm keeps the normalisation and the input size in a config beside the weights."""
    file = path.with_name("config.json")
    config = json.loads(file.read_bytes()) if file.is_file() else {}
    if "pretrained_cfg" not in config:
        warn(
            f"{path} does not describe its model. It is taken to have GELU, ImageNet's mean and "
            f"deviation, and heads of width {USUAL_HEAD_WIDTH} unless a config says otherwise."
        )
        return spec
    inputs = config["pretrained_cfg"]
    _, height, width = inputs["input_size"]
    return replace(
        spec,
        heads=config.get("model_args", {}).get("num_heads"),
        grid=(height // spec.patch_size, width // spec.patch_size),
        mean=tuple(inputs["mean"]),
        std=tuple(inputs["std"]),
    )
