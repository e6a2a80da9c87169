"""What the downstream configs need beyond stock OpenMMLab. Nothing here imports mmdet or mmseg."""

from cmtmae_mm.downstream.class_folders import ClassFolders, LoadAsDisplayed
from cmtmae_mm.downstream.fair_loss import LogitAdjustedLoss
from cmtmae_mm.downstream.iou_loss import MeanIoULoss
from cmtmae_mm.downstream.many_bands import ResizeBands
from cmtmae_mm.downstream.pyramid import SimplePyramid
from cmtmae_mm.downstream.pyramid_backbone import CMTMAEPyramid
from cmtmae_mm.downstream.timm_backbone import TimmBackbone
from cmtmae_mm.downstream.windowed_vit import WindowedViT

__all__ = [
    "CMTMAEPyramid",
    "ClassFolders",
    "LoadAsDisplayed",
    "LogitAdjustedLoss",
    "MeanIoULoss",
    "ResizeBands",
    "SimplePyramid",
    "TimmBackbone",
    "WindowedViT",
]
