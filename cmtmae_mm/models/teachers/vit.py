"""Any other ViT as a teacher."""

from collections.abc import Sequence

from mmpretrain.registry import MODELS

from cmtmae_mm.models.teachers.pretrained import PretrainedTeacher
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.public import public_name, read_public


@MODELS.register_module()
class ViTTeacher(PretrainedTeacher):
    """
    Args:
        name: A timm model (`vit_small_patch16_224.dino`), a hub repository or a folder
            (`facebook/dinov2-small`), or any other ENCODER.
    """

    def __init__(
        self,
        grid: Grid,
        name: str,
        features: str = "norm",
        scale: float = 1,
        from_blocks: Sequence[int] | None = None,
    ) -> None:
        public = public_name(name)
        source = read_public(public) if public else read_encoder(name)
        super().__init__(name, source, grid, features, scale, from_blocks)
