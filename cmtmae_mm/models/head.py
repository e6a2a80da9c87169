"""The loss."""

import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice


@MODELS.register_module()
class CMTMAEHead(nn.Module):
    """Chooses the targets and measures the distance to them, in fp32.

    Args:
        target: The teachers' `features`, or MAE's `pixels`.
        distance: Between features: `unit` sums squares between unit vectors, and `mse` averages
            them between the raw ones.
        norm_pix: Standardise each patch's pixels.
        visible_weight: The weight of a loss that matches the teacher on the encoder's class and
            visible tokens (fast recipe).
    """

    def __init__(
        self,
        target: str = "features",
        distance: str = "unit",
        norm_pix: bool = True,
        visible_weight: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice("head.target", target, ("features", "pixels"))
        check_choice("head.distance", distance, ("unit", "mse"))
        if visible_weight < 0:
            raise UserError(f"head.visible_weight is {visible_weight}; it must be 0 or more.")
        self.target, self.distance = target, distance
        self.norm_pix, self.visible_weight = norm_pix, visible_weight

    def weights(self, alpha: float) -> dict[str, float]:
        """The loss terms in use, with their weights."""
        terms = (
            {"teacher": 1 - alpha, "student": alpha}
            if self.target == "features"
            else {"pixel": 1.0}
        )
        terms["visible"] = self.visible_weight
        return {name: weight for name, weight in terms.items() if weight > 0}

    def forward(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        """The error of each token, (B, tokens)."""
        prediction, target = prediction.float(), target.float()
        if name == "pixel" and self.norm_pix:
            mean, spread = patch_statistics(target)
            target = (target - mean) / spread
        if name == "pixel" or self.distance == "mse":
            return (prediction - target).square().mean(-1)
        return (F.normalize(prediction, dim=-1) - F.normalize(target, dim=-1)).square().sum(-1)

    def term(self, name: str, prediction: Tensor, target: Tensor) -> Tensor:
        errors = self(name, prediction, target)
        if name == "visible":  # the class token counts as much as all the patches
            return (errors[:, 0].mean() + errors[:, 1:].mean()) / 2
        return errors.mean()


def patch_statistics(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's mean and standard deviation, as MAE takes them."""
    return pixels.mean(-1, keepdim=True), (pixels.var(-1, keepdim=True) + 1e-6).sqrt()
