"""The weights that a run starts from: any ENCODER or timm backbone, with any number of bands."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch.nn.functional as F

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.public.model import PublicModel, Unsupported
from cmtmae_mm.weights.spec import TIMM_BACKBONE, EncoderSpec, EncoderWeights

FIRST_LAYER = "patch_embed.projection.weight"


def read_start(source: str | Path) -> EncoderWeights:
    """As `read_encoder`, which takes only ViTs from the hub."""
    try:
        return read_encoder(source)
    except Unsupported as error:
        if not error.is_timm_backbone:
            raise
        return _from_timm(error.model)


def _from_timm(model: PublicModel) -> EncoderWeights:
    """Its patch size is 1, so its grid is its input size."""
    network, config = model.network, model.network.pretrained_cfg
    options = {"model_name": config["architecture"], "first_conv": config["first_conv"]}
    width = getattr(network, "head_hidden_size", network.num_features)
    student = {"type": TIMM_BACKBONE, "options": options}
    spec = EncoderSpec(
        width, 0, None, 0, 1, model.image_size, model.mean, model.std, student=student
    )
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
    padded = F.pad(state[name := first_layer(spec)], (0, 0, 0, 0, 0, channels - spec.channels))
    return EncoderWeights(widened_spec(spec, channels), {**state, name: padded})


def first_layer(spec: EncoderSpec) -> str:
    if spec.student and spec.is_timm:
        return f"timm_model.{spec.student['options']['first_conv']}.weight"
    return FIRST_LAYER
