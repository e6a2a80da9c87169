"""The loss."""

from collections.abc import Sequence
from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.masker import Tokens
from cmtmae_mm.models.sources import MOMENTUM, TEACHER
from cmtmae_mm.models.terms import FeatureTerm, LossTerm, PixelTerm, VisibleTerm
from cmtmae_mm.runtime.compiling import compilable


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
