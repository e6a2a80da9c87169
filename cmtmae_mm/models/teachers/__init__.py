"""Frozen teachers. Each library's weights are converted to one kind of tower, timm's ViT."""

from cmtmae_mm.models.teachers.clip import CLIPTeacher
from cmtmae_mm.models.teachers.vit import ViTTeacher

__all__ = ["CLIPTeacher", "ViTTeacher"]
