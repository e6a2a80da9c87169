"""A public model as its library defines it."""

from typing import Any, NamedTuple

from cmtmae_mm.errors import UserError


class PublicModel(NamedTuple):
    """`network` is a timm model wherever timm can express it, and otherwise transformers' own.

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


class Unreadable(UserError):
    """A name, a folder or a network failure that gives no model."""


class Unsupported(UserError):
    """An architecture that the backbone cannot hold. It may still be a teacher."""

    def __init__(self, name: str, feature: str) -> None:
        super().__init__(
            f"{name} cannot be an encoder: the backbone cannot hold {feature}.\n"
            "It holds ViT, ViT-MAE, DINOv2, CLIP and SigLIP. Any other ViT can be a --teacher."
        )
