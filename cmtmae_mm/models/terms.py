"""The terms of the loss: what each predicts, from which tokens, and how far off it is."""

from typing import Any, ClassVar, Literal, NamedTuple

import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.masker import Mask
from cmtmae_mm.models.tokens import patchify, take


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

    name: ClassVar[str]
    source: ClassVar[Literal["teacher", "momentum"] | None] = None
    # The decoder's at the hidden patches, or the encoder's class token and visible patches.
    tokens: ClassVar[Literal["hidden", "visible"]] = "hidden"

    def __init__(self, weight: float = 1.0, distance: str = "unit") -> None:
        super().__init__()
        own = type(self).__name__
        check_choice(f"{own}'s distance", distance, ("unit", "mse"))
        check_choice(f"{own}.source", self.source, ("teacher", "momentum", None))
        check_choice(f"{own}.tokens", self.tokens, ("hidden", "visible"))
        if not weight >= 0:
            raise UserError(f"{own}'s weight is {weight}; it must be 0 or more.")
        self.weight, self.distance = weight, distance

    def share(self, alpha: float) -> float:
        """Multiplies the weight. `alpha` is 0 in stage 1. A term without weight gets no head."""
        return 1.0

    def width(self, patch_size: int, channels: int, features: int) -> int:
        """Of the target. `features` is the source's width."""
        return features

    def target(self, step: Step) -> Tensor:
        """(B * R, K, width), computed without gradients."""
        return step.features

    def errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Of each token, (B * R, K). Both arguments are in fp32."""
        if self.distance == "mse":
            return (prediction - target).square().mean(-1)
        return (F.normalize(prediction, dim=-1) - F.normalize(target, dim=-1)).square().sum(-1)

    def reduce(self, errors: Tensor) -> Tensor:
        return errors.mean()


class TeacherTerm(LossTerm):
    """(1 - alpha) * d(f_t, pred_t)"""

    name, source = "teacher", "teacher"

    def share(self, alpha: float) -> float:
        return 1 - alpha


class MomentumTerm(LossTerm):
    """alpha * d(f_s, pred_s)"""

    name, source = "student", "momentum"

    def share(self, alpha: float) -> float:
        return alpha


class VisibleTerm(LossTerm):
    """The teacher's features at the tokens that the encoder gives. Ours, beyond the paper."""

    name, source, tokens = "visible", "teacher", "visible"

    def reduce(self, errors: Tensor) -> Tensor:
        """The class token counts as much as all the patches."""
        return (errors[:, 0].mean() + errors[:, 1:].mean()) / 2


@MODELS.register_module()
class PooledTerm(LossTerm):
    """The teacher's class token from the mean of the visible patches, which is what probes read."""

    name, source, tokens = "pooled", "teacher", "visible"

    def errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        return super().errors(prediction[:, 1:].mean(1, keepdim=True), target[:, :1])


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
