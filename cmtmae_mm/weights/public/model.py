"""A public model as its library defines it, and the two ways in which one can fail."""

from typing import Any, NamedTuple

from cmtmae_mm import migrations
from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.spec import ONLY_FINETUNE


class PublicModel(NamedTuple):
    """A published network with the input that it takes.

    `network` is a timm model wherever timm can express it, and otherwise transformers' own.
    A timm model's `head` is CLIP's projection, or nothing.
    """

    name: str
    network: Any
    form: str  # timm, transformers or open_clip
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: tuple[int, int]  # its preprocessor's
    antialias: bool  # how its library resizes positions
    family: str | None  # the model type; None for our export of an encoder trained from scratch
    model_args: dict[str, Any] | None = None  # how a timm config changes its architecture


def recorded_family(config: dict[str, Any], default: str) -> str | None:
    """Returns the family that our export wrote in its config, or `default` for any other model."""
    if "cmtmae_family" in config:
        return config["cmtmae_family"]
    return None if migrations.is_export_without_family(config) else default


class ModelUnavailable(UserError):
    """A wrong name, a damaged folder or a network failure, which gives no model."""


class Unsupported(UserError):
    """An architecture that the backbone cannot hold. It may still be a teacher."""

    def __init__(self, model: PublicModel, feature: str) -> None:
        self.model = model
        self.feature = feature
        if self.is_timm_backbone:
            super().__init__(f"{model.name} is no plain ViT. {ONLY_FINETUNE}")
        else:
            super().__init__(
                f"{model.name} cannot be an encoder: the backbone cannot hold {feature}.\n"
                "It holds ViT, ViT-MAE, DINOv2, CLIP and SigLIP. Any other ViT can be a --teacher."
            )

    @property
    def is_timm_backbone(self) -> bool:
        """Whether the model is timm's and has features at four strides, as a ConvNet or Swin."""
        network = self.model.network
        if self.model.form != "timm" or not hasattr(network, "forward_intermediates"):
            return False
        strides = {stage["reduction"] for stage in getattr(network, "feature_info", ())}
        return len(strides) >= 4
