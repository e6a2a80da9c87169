"""The terms of the loss: what each predicts, from which tokens, and how far off it is."""

from typing import Any, NamedTuple, get_args

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.masker import Mask, Tokens
from cmtmae_mm.models.sources import MOMENTUM, TEACHER
from cmtmae_mm.models.tokens import patchify, take

SHORTEST = 1e-12  # the length that stands in for a zero vector's
TEMPERATURE = 0.1  # of the cosines that `PooledTerm` contrasts


class Step(NamedTuple):
    """What a term may make its target from. With R masks an image, `mask` has B * R rows."""

    images: Tensor  # the student's normalised input, (B, C, height, width)
    patch_size: int
    mask: Mask
    features: Any  # of the term's `source` at its `tokens`, (B * R, K, D); None without a source

    def hidden_patches(self, images: Tensor) -> Tensor:
        """Of any pictures of the input's size: (B * R, M, pixels * their channels)."""
        return take(patchify(images, self.patch_size), self.mask.hidden)


class LossTerm(nn.Module):
    """The model gives each term a linear head, and logs it as `loss_NAME`.

    As it is, a term predicts its source's features at the hidden patches.

    Args:
        distance: `unit` sums squares between unit vectors; `mse` averages them between raw ones.
    """

    name: str
    source: str | None = None  # `teacher`, `momentum`, or a name in the model's `teachers`
    # The decoder's at the `hidden` patches or at `all` tokens, or the encoder's `visible` ones.
    tokens: Tokens = "hidden"

    def __init__(self, weight: float = 1.0, distance: str = "unit") -> None:
        super().__init__()
        own = type(self).__name__
        check_choice(f"{own}'s distance", distance, ("unit", "mse"))
        check_choice(f"{own}.tokens", self.tokens, get_args(Tokens))
        if not weight >= 0:
            raise UserError(f"{own}'s weight is {weight}; it must be 0 or more.")
        self.weight, self.distance = weight, distance

    def share(self, alpha: float) -> float:
        """Multiplies the weight. `alpha` is 0 in stage 1. A term without weight gets no head."""
        return 1.0

    def width(self, patch_size: int, channels: int, features: int) -> int:
        """Of the target. `features` is the source's width."""
        return features

    def head_input(self, tokens: Tensor) -> Tensor:
        """What the head reads, of the term's tokens (B * R, K, D)."""
        return tokens

    def target(self, step: Step) -> Tensor:
        """(B * R, K, width), computed without gradients."""
        return step.features

    def errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Of each token, (B * R, K). Both arguments are in fp32."""
        if self.distance == "mse":
            return (prediction - target).square().mean(-1)
        return unit_distance(prediction, target)

    def reduce(self, errors: Tensor) -> Tensor:
        return errors.mean()


def unit_distance(prediction: Tensor, target: Tensor) -> Tensor:
    """|p / |p| - t / |t||^2, which is 2 - 2 cos. That form reads each tensor less often."""
    lengths = [each.norm(dim=-1).clamp_min(SHORTEST) for each in (prediction, target)]
    return 2 - 2 * (prediction * target).sum(-1) / lengths[0] / lengths[1]


@MODELS.register_module()
class FeatureTerm(LossTerm):
    """The paper's: alpha * d(f_s, pred_s) for the momentum encoder, and the rest for a teacher.

    Args:
        name: By default the source's.
    """

    def __init__(
        self,
        source: str,
        name: str | None = None,
        tokens: Tokens = "hidden",
        weight: float = 1.0,
        distance: str = "unit",
    ) -> None:
        self.name, self.source, self.tokens = name or source, source, tokens
        super().__init__(weight, distance)

    def share(self, alpha: float) -> float:
        return alpha if self.source == MOMENTUM else 1 - alpha


class VisibleTerm(LossTerm):
    """The teacher's features at the tokens that the encoder gives. Ours, beyond the paper."""

    name, source, tokens = "visible", TEACHER, "visible"

    def reduce(self, errors: Tensor) -> Tensor:
        """The class token counts as much as all the patches."""
        return (errors[:, 0].mean() + errors[:, 1:].mean()) / 2


@MODELS.register_module()
class PooledTerm(LossTerm):
    """The teacher's class token from the mean of the visible patches, which is what probes read.

    Args:
        contrast: The weight of a cross-entropy that asks the prediction to be as similar to each
            target in the micro-batch as its own target is.
    """

    name, source, tokens = "pooled", TEACHER, "visible"

    def __init__(self, weight: float = 1.0, distance: str = "unit", contrast: float = 0.0) -> None:
        super().__init__(weight, distance)
        if not contrast >= 0:
            raise UserError(f"PooledTerm's contrast is {contrast}; it must be 0 or more.")
        self.contrast = contrast

    def head_input(self, tokens: Tensor) -> Tensor:
        return tokens[:, 1:].mean(1, keepdim=True)

    def target(self, step: Step) -> Tensor:
        return step.features[:, :1]

    def errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        distances = super().errors(prediction, target)
        if not self.contrast:
            return distances
        predicted, true = (F.normalize(each[:, 0], dim=-1) for each in (prediction, target))
        with torch.autocast(true.device.type, enabled=False):
            wanted = (true @ true.T / TEMPERATURE).softmax(1)
            entropies = F.cross_entropy(predicted @ true.T / TEMPERATURE, wanted, reduction="none")
        return distances + self.contrast * entropies[:, None]


class PixelTerm(LossTerm):
    """MAE's."""

    name = "pixel"

    def __init__(self, weight: float, norm_pix: bool) -> None:
        super().__init__(weight, "mse")
        self.norm_pix = norm_pix

    def width(self, patch_size: int, channels: int, features: int) -> int:
        return channels * patch_size**2

    def target(self, step: Step) -> Tensor:
        return step.hidden_patches(step.images)

    def errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        if self.norm_pix:
            mean, spread = patch_statistics(target)
            target = (target - mean) / spread
        return super().errors(prediction, target)


def patch_statistics(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's mean and standard deviation, as MAE takes them."""
    return pixels.mean(-1, keepdim=True), (pixels.var(-1, keepdim=True) + 1e-6).sqrt()
