"""The weights that a run starts from: any ENCODER or timm backbone, with any number of bands."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch.nn.functional as F

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.keys import PATCH_WEIGHT
from cmtmae_mm.weights.public.model import PublicModel, Unsupported
from cmtmae_mm.weights.spec import TIMM_BACKBONE, EncoderSpec, EncoderWeights

# The arguments of a timm model that `finetune` sets by itself.
_CHOSEN_HERE = ("in_chans", "num_classes", "global_pool", "strict_img_size")


def read_start(source: str | Path) -> EncoderWeights:
    """As `read_encoder`, which takes only ViTs from the hub."""
    try:
        return read_encoder(source)
    except Unsupported as error:
        if error.is_timm_backbone:
            return _from_timm(error.model)
        raise UserError(
            f"{error.model.name} cannot be fine-tuned: the backbone cannot hold {error.feature}.\n"
            "Start from ViT, ViT-MAE, DINOv2, CLIP or SigLIP, or from a timm network with four "
            "stages, such as timm/resnet18.a1_in1k."
        ) from error


def _from_timm(model: PublicModel) -> EncoderWeights:
    """Its patch size is 1, so its grid is its input size."""
    import timm

    network, config = model.network, model.network.pretrained_cfg
    name = config["architecture"]
    usual = timm.get_pretrained_cfg(name)  # an export with more bands names no first layer
    first_conv = config.get("first_conv") or getattr(usual, "first_conv", None)
    options = {"model_name": name, "first_conv": first_conv}
    arguments = {k: v for k, v in (model.model_args or {}).items() if k not in _CHOSEN_HERE}
    if config.get("fixed_input_size") and usual and usual.input_size[1:] != model.image_size:
        arguments["img_size"] = model.image_size
    if arguments:
        options["model_args"] = arguments
    width = getattr(network, "head_hidden_size", network.num_features)
    student = {"type": TIMM_BACKBONE, "options": options}
    spec = EncoderSpec(width, 0, None, 0, 1, model.image_size, model.mean, model.std)
    channels = len(model.mean) if "in_chans" in (model.model_args or {}) else 3
    spec = replace(spec, channels=channels, student=student)
    return EncoderWeights(spec, {f"timm_model.{k}": v for k, v in network.state_dict().items()})


def widened_spec(spec: EncoderSpec, channels: int) -> EncoderSpec:
    if (extra := channels - spec.channels) and (extra < 0 or spec.channels != 3):
        raise UserError(
            f"The start takes {spec.channels} channels, and --bands gives {channels}. "
            "Give as many bands as it has, or start from an RGB encoder."
        )
    mean, std = (own + (round(fmean(own), 4),) * extra for own in (spec.mean, spec.std))
    return replace(spec, channels=channels, mean=mean, std=std)


def widened(weights: EncoderWeights, channels: int) -> EncoderWeights:
    """The channels after the first three begin with no weight, so the features stay the same."""
    spec, state = weights
    if channels == spec.channels:
        return weights
    new_channels = (0, 0, 0, 0, 0, channels - spec.channels)
    padded = {name: F.pad(state[name], new_channels) for name in first_layers(spec)}
    return EncoderWeights(widened_spec(spec, channels), state | padded)


def first_layers(spec: EncoderSpec) -> list[str]:
    """Names the weights that read the image. MobileOne and its kind have parallel branches."""
    if not (spec.student and spec.is_timm):
        return [PATCH_WEIGHT]
    layers = spec.student["options"]["first_conv"] or ()
    layers = [layers] if isinstance(layers, str) else layers
    return [f"timm_model.{layer}.weight" for layer in layers]
