"""The loss: what each term predicts, from which tokens, and how the terms are weighted."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.masker import Mask, Tokens
from cmtmae_mm.models.sources import MOMENTUM, TEACHER
from cmtmae_mm.models.tokens import patchify, take
from cmtmae_mm.runtime.compiling import compilable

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


@MODELS.register_module()
class CMTMAEHead(nn.Module):
    """Holds the terms of the loss, by name.

    Args:
        target: The teachers' `features`, MAE's `pixels`, or None to leave it to `terms`.
        distance: Between features, as `LossTerm` takes it.
        norm_pix: Standardise each patch's pixels.
        visible_weight: The weight of `VisibleTerm`.
        terms: The configs of further `LossTerm`s.
        tokens: Score the features at the `hidden` patches, as the paper does, or at `all` tokens.
    """

    def __init__(
        self,
        target: str | None = "features",
        distance: str = "unit",
        norm_pix: bool = True,
        visible_weight: float = 0.0,
        terms: Sequence[dict] = (),
        tokens: Tokens = "hidden",
    ) -> None:
        super().__init__()
        check_choice("head.target", target, ("features", "pixels", None))
        check_choice("head.distance", distance, ("unit", "mse"))
        check_choice("head.tokens", tokens, ("hidden", "all"))
        if tokens == "all" and target != "features":
            raise UserError("head.tokens='all' is for head.target='features'. Leave it out.")
        if not isinstance(terms, list | tuple):
            raise UserError("head.terms is a list of configs, such as [dict(type='MyTerm')].")
        self.target, self.distance = target, distance
        self.norm_pix, self.visible_weight = norm_pix, visible_weight
        self.terms: Any = nn.ModuleDict()
        for term in (
            FeatureTerm(TEACHER, "teacher", tokens, float(target == "features"), distance),
            FeatureTerm(MOMENTUM, "student", tokens, float(target == "features"), distance),
            PixelTerm(float(target == "pixels"), norm_pix),
            VisibleTerm(visible_weight, distance),
            *map(_build_term, terms),
        ):
            name = getattr(term, "name", "")
            if not name.isidentifier() or hasattr(self.terms, name) or name == "decoder":
                raise UserError(
                    f"{type(term).__name__} needs a `name` of its own, of one word. {name!r} is "
                    "none, or is taken by another term or by torch."
                )
            self.terms[name] = term

    def weights(self, alpha: float) -> dict[str, float]:
        """Of the terms that have any at this alpha."""
        weights = {name: term.weight * term.share(alpha) for name, term in self.terms.items()}
        return {name: weight for name, weight in weights.items() if weight > 0}

    def forward(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        """The error of each token, in fp32."""
        if prediction.shape != target.shape:
            raise UserError(
                f"The {name} term's target is {tuple(target.shape)}, and its prediction "
                f"{tuple(prediction.shape)}. Make its `width`, `tokens` and `target` agree."
            )
        return self.terms[name].errors(prediction.float(), target.float())

    @compilable
    def term(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        return self.terms[name].reduce(self(name, prediction, target))


def _build_term(config: dict) -> LossTerm:
    kind = MODELS.get(config["type"]) if isinstance(config["type"], str) else config["type"]
    if kind and not issubclass(kind, LossTerm):
        raise UserError(f"head.terms has {kind.__name__}, which must be a LossTerm.")
    return MODELS.build(config)
