_base_ = "cmtmae_vit-b.py"

model = dict(backbone=dict(img_size=64, arch="mini", patch_size=8))
_base_.test_dataloader.dataset.pipeline[1].scale = 73
_base_.test_dataloader.dataset.pipeline[2].crop_size = 64
