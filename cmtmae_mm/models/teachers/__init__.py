"""Frozen teachers. A plain ViT runs on our backbone, and any other through its own forward."""

from cmtmae_mm.models.teachers.base import Teacher
from cmtmae_mm.models.teachers.pretrained import CLIPTeacher, ViTTeacher

__all__ = ["CLIPTeacher", "Teacher", "ViTTeacher"]
