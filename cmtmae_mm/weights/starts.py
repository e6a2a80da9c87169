"""The weights that a run starts from: any ENCODER or timm backbone, with any number of bands."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch.nn.functional as F

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.keys import PATCH_WEIGHT
from cmtmae_mm.weights.origin import shareable
from cmtmae_mm.weights.public.model import PublicModel, Unsupported
from cmtmae_mm.weights.spec import TIMM_BACKBONE, EncoderSpec, EncoderWeights

# The arguments of a timm model that `finetune` sets by itself.
_SET_BY_FINETUNE = ("in_chans", "num_classes", "global_pool", "strict_img_size")


def read_start(source: str | Path) -> EncoderWeights:
    """Reads anything that `read_encoder` does, or a timm network with four stages."""
    try:
        return read_encoder(source)
    except Unsupported as error:
        if error.is_timm_backbone:
            return _timm_backbone_weights(error.model)
        raise UserError(
            f"{error.model.name} cannot be fine-tuned: the backbone cannot hold {error.feature}.\n"
            "Start from ViT, ViT-MAE, DINOv2, CLIP or SigLIP, or from a timm network with four "
            "stages, such as timm/resnet18.a1_in1k."
        ) from error


def _timm_backbone_weights(model: PublicModel) -> EncoderWeights:
    network = model.network
    spec = EncoderSpec(
        width=getattr(network, "head_hidden_size", network.num_features),
        depth=0,
        heads=None,
        mlp_width=0,
        patch_size=1,  # so that the grid is the input size
        grid=model.image_size,
        mean=model.mean,
        std=model.std,
        channels=len(model.mean) if "in_chans" in (model.model_args or {}) else 3,
        student={"type": TIMM_BACKBONE, "options": _timm_backbone_options(model)},
        start=shareable(model.name),
    )
    state = {f"timm_model.{name}": tensor for name, tensor in network.state_dict().items()}
    return EncoderWeights(spec, state)


def _timm_backbone_options(model: PublicModel) -> dict[str, Any]:
    import timm

    config = model.network.pretrained_cfg
    usual_config = timm.get_pretrained_cfg(config["architecture"])
    # An export with more bands names no first layer.
    first_conv = config.get("first_conv") or getattr(usual_config, "first_conv", None)
    options = {"model_name": config["architecture"], "first_conv": first_conv}

    saved_args = model.model_args or {}
    model_args = {key: value for key, value in saved_args.items() if key not in _SET_BY_FINETUNE}
    has_other_size = usual_config and usual_config.input_size[1:] != model.image_size
    if config.get("fixed_input_size") and has_other_size:
        model_args["img_size"] = model.image_size
    if model_args:
        options["model_args"] = model_args
    return options


def widened(weights: EncoderWeights, channels: int) -> EncoderWeights:
    """Adds input channels. They begin with no weight, so the features stay the same."""
    spec, state = weights
    if channels == spec.channels:
        return weights
    padding = (0, 0, 0, 0, 0, channels - spec.channels)  # of (outputs, channels, height, width)
    padded = {name: F.pad(state[name], padding) for name in first_layers(spec)}
    return EncoderWeights(widened_spec(spec, channels), state | padded)


def widened_spec(spec: EncoderSpec, channels: int) -> EncoderSpec:
    """Adds input channels, which are normalised as the average of red, green and blue is."""
    added = channels - spec.channels
    if added < 0 or (added > 0 and spec.channels != 3):
        raise UserError(
            f"The start takes {spec.channels} channels, and --bands gives {channels}. "
            "Give as many bands as it has, or start from an RGB encoder."
        )

    def extended(values: tuple[float, ...]) -> tuple[float, ...]:
        return values + (round(fmean(values), 4),) * added

    return replace(spec, channels=channels, mean=extended(spec.mean), std=extended(spec.std))


def first_layers(spec: EncoderSpec) -> list[str]:
    """Names the weights that read the image. MobileOne and its kind have parallel branches."""
    if not (spec.student and spec.is_timm):
        return [PATCH_WEIGHT]
    layers = spec.student["options"]["first_conv"] or ()
    if isinstance(layers, str):
        layers = [layers]
    return [f"timm_model.{layer}.weight" for layer in layers]
