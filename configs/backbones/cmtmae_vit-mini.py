_base_ = "cmtmae_vit-b.py"

model = dict(backbone=dict(img_size=64, arch="mini", patch_size=8))
