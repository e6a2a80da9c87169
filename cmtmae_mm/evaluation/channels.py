"""Standardising an encoder's channels. A few large ones would otherwise decide every cosine."""

import torch
from torch import Tensor, nn

MOST_GAIN = 10  # so that a constant channel's rounding noise stays small
FEW, DOMINANT, FEWEST_IMAGES = 0.01, 0.5, 16  # shares of the channels and of the variance


def channel_statistics(features: Tensor) -> tuple[Tensor, Tensor]:
    return features.mean(0), features.std(0, correction=0) + 1e-6


def equalising(features: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and shift that centre each channel and give it the median channel's deviation."""
    mean, std = channel_statistics(features)
    scale = (std.median() / std).clamp_max(MOST_GAIN)
    return scale, -scale * mean


@torch.no_grad()
def fold_into(norm: nn.LayerNorm, scale: Tensor, shift: Tensor) -> None:
    """The norm then gives `scale * output + shift`."""
    norm.weight.mul_(scale)
    norm.bias.mul_(scale).add_(shift)


def imbalance(features: Tensor) -> str | None:
    """Says so if a few channels hold most of the variance between images."""
    if len(features) < FEWEST_IMAGES or not (few := int(FEW * features.shape[1])):
        return None
    variances = features.var(0)
    if not (share := float(variances.topk(few).values.sum() / variances.sum())) > DOMINANT:
        return None
    return f"{few} of the {len(variances)} channels hold {share:.0%} of these features' variance"
