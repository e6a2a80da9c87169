# Our mini ViT alone, for `mmpretrain.get_model`.
_base_ = "cmtmae_vit-b.py"

model = dict(backbone=dict(img_size=64, arch="mini", patch_size=8))
# MAE: the crop has seven eighths of the short side.
_base_.test_dataloader.dataset.pipeline[1].scale = 73
_base_.test_dataloader.dataset.pipeline[2].crop_size = 64
