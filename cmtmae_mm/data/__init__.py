"""Finding, decoding and batching images."""

from cmtmae_mm.data.crops import ImageCrops

__all__ = ["ImageCrops"]
