"""The loss: what each term predicts, from which tokens, and how the terms are weighted."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.masker import Mask, Tokens
from cmtmae_mm.models.parts import class_in
from cmtmae_mm.models.sources import MOMENTUM, TEACHER
from cmtmae_mm.models.tokens import patchify, take
from cmtmae_mm.runtime.compiling import compilable

LEAST_LENGTH = 1e-12  # stands in for a zero vector's
CONTRAST_TEMPERATURE = 0.1  # of the cosines that `PooledTerm` contrasts
DISTANCES = ("unit", "mse")


class Step(NamedTuple):
    """What a term may make its target from. With R masks an image, `mask` has B * R rows."""

    images: Tensor  # the student's normalised input, (B, C, height, width)
    patch_size: int
    mask: Mask
    features: Any  # of the term's `source` at its `tokens`, (B * R, K, D); None without a source

    def hidden_patches(self, images: Tensor) -> Tensor:
        """Cuts them from any pictures of the input's size: (B * R, M, pixels * channels)."""
        return take(patchify(images, self.patch_size), self.mask.hidden)


class LossTerm(nn.Module):
    """One term of the loss. The model gives it a linear head, and logs it as `loss_NAME`.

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
        class_name = type(self).__name__
        check_choice(f"{class_name}'s distance", distance, DISTANCES)
        check_choice(f"{class_name}.tokens", self.tokens, get_args(Tokens))
        if not weight >= 0:
            raise UserError(f"{class_name}'s weight is {weight}; it must be 0 or more.")
        self.weight = weight
        self.distance = distance

    def share(self, alpha: float) -> float:
        """Returns a factor of the weight. `alpha` is 0 in stage 1."""
        return 1.0

    def width(self, patch_size: int, channels: int, features: int) -> int:
        """Returns the target's width. `features` is the source's width."""
        return features

    def head_input(self, tokens: Tensor) -> Tensor:
        """Returns what the head reads of the term's tokens (B * R, K, D)."""
        return tokens

    def target(self, step: Step) -> Tensor:
        """Returns the target, (B * R, K, width). It runs without gradients."""
        return step.features

    def errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Returns each token's error, (B * R, K). Both arguments are in fp32."""
        if self.distance == "mse":
            return (prediction - target).square().mean(-1)
        return unit_distance(prediction, target)

    def reduce(self, errors: Tensor) -> Tensor:
        return errors.mean()


def unit_distance(prediction: Tensor, target: Tensor) -> Tensor:
    """Returns |p / |p| - t / |t||^2 as 2 - 2 cos, which reads each tensor less often."""
    prediction_length = prediction.norm(dim=-1).clamp_min(LEAST_LENGTH)
    target_length = target.norm(dim=-1).clamp_min(LEAST_LENGTH)
    return 2 - 2 * (prediction * target).sum(-1) / prediction_length / target_length


@MODELS.register_module()
class FeatureTerm(LossTerm):
    """The paper's term, weighted by alpha for the momentum encoder and 1 - alpha for a teacher.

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
        self.name = name or source
        self.source = source
        self.tokens = tokens
        super().__init__(weight, distance)

    def share(self, alpha: float) -> float:
        return alpha if self.source == MOMENTUM else 1 - alpha


class VisibleTerm(LossTerm):
    """Predicts the teacher's features at the visible tokens. It is ours, and not in the paper."""

    name = "visible"
    source = TEACHER
    tokens = "visible"

    def reduce(self, errors: Tensor) -> Tensor:
        """The class token counts as much as all the patches."""
        return (errors[:, 0].mean() + errors[:, 1:].mean()) / 2


@MODELS.register_module()
class PooledTerm(LossTerm):
    """Predicts the teacher's class token from the visible patches' mean, which probes read.

    Args:
        contrast: The weight of a cross-entropy that asks the prediction to be as similar to each
            target in the micro-batch as its own target is.
    """

    name = "pooled"
    source = TEACHER
    tokens = "visible"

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
        predicted = F.normalize(prediction[:, 0], dim=-1)
        true = F.normalize(target[:, 0], dim=-1)
        with torch.autocast(true.device.type, enabled=False):
            true_similarities = (true @ true.T / CONTRAST_TEMPERATURE).softmax(1)
            logits = predicted @ true.T / CONTRAST_TEMPERATURE
            cross_entropies = F.cross_entropy(logits, true_similarities, reduction="none")
        return distances + self.contrast * cross_entropies[:, None]


class PixelTerm(LossTerm):
    """Predicts the pixels of the hidden patches, as MAE does."""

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
            mean, deviation = patch_statistics(target)
            target = (target - mean) / deviation
        return super().errors(prediction, target)


def patch_statistics(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each patch's mean and standard deviation, as MAE takes them."""
    mean = pixels.mean(-1, keepdim=True)
    variance = pixels.var(-1, keepdim=True)
    return mean, (variance + 1e-6).sqrt()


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
        check_choice("head.distance", distance, DISTANCES)
        check_choice("head.tokens", tokens, ("hidden", "all"))
        if tokens == "all" and target != "features":
            raise UserError("head.tokens='all' is for head.target='features'. Leave it out.")
        if not isinstance(terms, list | tuple):
            raise UserError("head.terms is a list of configs, such as [dict(type='MyTerm')].")
        self.target = target
        self.distance = distance
        self.norm_pix = norm_pix
        self.visible_weight = visible_weight

        feature_weight = 1.0 if target == "features" else 0.0
        pixel_weight = 1.0 if target == "pixels" else 0.0
        self.terms: Any = nn.ModuleDict()
        self._add(FeatureTerm(TEACHER, "teacher", tokens, feature_weight, distance))
        # As in the paper, the momentum encoder's targets are called the student's.
        self._add(FeatureTerm(MOMENTUM, "student", tokens, feature_weight, distance))
        self._add(PixelTerm(pixel_weight, norm_pix))
        self._add(VisibleTerm(visible_weight, distance))
        for config in terms:
            self._add(_build_term(config))

    def _add(self, term: LossTerm) -> None:
        name = getattr(term, "name", "")
        is_taken = hasattr(self.terms, name) or name == "decoder"  # `decoder_pred` is for pixels
        if not name.isidentifier() or is_taken:
            raise UserError(
                f"{type(term).__name__} needs a `name` of its own, of one word. {name!r} is "
                "none, or is taken by another term or by torch."
            )
        self.terms[name] = term

    def weights(self, alpha: float) -> dict[str, float]:
        """Returns the weights of the terms that have any at this alpha."""
        weights = {name: term.weight * term.share(alpha) for name, term in self.terms.items()}
        return {name: weight for name, weight in weights.items() if weight > 0}

    def forward(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        """Returns a term's error at each token, in fp32."""
        if prediction.shape != target.shape:
            raise UserError(
                f"The {name} term's target is {tuple(target.shape)}, and its prediction "
                f"{tuple(prediction.shape)}. Make its `width`, `tokens` and `target` agree."
            )
        return self.terms[name].errors(prediction.float(), target.float())

    @compilable
    def term(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        """Returns a term's value, before its weight."""
        errors = self(name, prediction, target)
        return self.terms[name].reduce(errors)


def _build_term(config: dict) -> LossTerm:
    term_class = class_in(config)
    if term_class and not issubclass(term_class, LossTerm):
        raise UserError(f"head.terms has {term_class.__name__}, which must be a LossTerm.")
    return MODELS.build(config)
