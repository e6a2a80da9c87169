"""A trained encoder as a plain module."""

from pathlib import Path

from torch import Tensor, nn

from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.preprocessor import Normalise
from cmtmae_mm.weights.encoder_file import EncoderWeights, read_encoder


class Encoder(nn.Module):
    """From normalised images (B, 3, height, width) to normed tokens (B, 1 + N, D).

    `spec` describes it, and `normalise` prepares uint8 RGB images for it.
    """

    def __init__(self, weights: EncoderWeights, source: str | Path = "The encoder") -> None:
        super().__init__()
        self.backbone = CMTMAEViT(**weights.spec.backbone_options())
        self.backbone.load_pretrained(weights, source)
        self.spec = self.backbone.spec(weights.spec.mean, weights.spec.std)
        self.normalise = Normalise(self.spec.mean, self.spec.std)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)[-1]


def load_encoder(path: str | Path) -> Encoder:
    """The encoder in a checkpoint, an encoder file or a work folder, on the CPU in eval mode."""
    return Encoder(read_encoder(path), path)
