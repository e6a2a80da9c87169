"""Standardising an encoder's channels. A few large ones would otherwise decide every cosine."""

import torch
from torch import Tensor, nn

FEWEST_IMAGES = 16  # for statistics that mean something
MAX_GAIN = 10  # so that a constant channel's rounding noise stays small
# Features are imbalanced if this share of the channels holds more than that share of the variance.
LOUD_CHANNELS_SHARE = 0.01
LOUD_VARIANCE_SHARE = 0.5


def channel_statistics(features: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and the deviation of each channel of (images, channels)."""
    return features.mean(0), features.std(0, correction=0) + 1e-6


def equalising(features: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scale and shift that centre each channel and give it the median deviation."""
    mean, std = channel_statistics(features)
    scale = (std.median() / std).clamp_max(MAX_GAIN)
    return scale, -scale * mean


@torch.no_grad()
def fold_into(norm: nn.LayerNorm, scale: Tensor, shift: Tensor) -> None:
    """Changes the norm so that it gives `scale * output + shift`."""
    norm.weight.mul_(scale)
    norm.bias.mul_(scale).add_(shift)


def describe_imbalance(features: Tensor) -> str | None:
    """Says so if a few channels hold most of the variance between images."""
    images, channels = features.shape
    loud_channels = int(LOUD_CHANNELS_SHARE * channels)
    if images < FEWEST_IMAGES or not loud_channels:
        return None
    variances = features.var(0)
    share = float(variances.topk(loud_channels).values.sum() / variances.sum())
    if share > LOUD_VARIANCE_SHARE:
        return (
            f"{loud_channels} of the {channels} channels hold {share:.0%} of these features' "
            "variance"
        )
    return None
