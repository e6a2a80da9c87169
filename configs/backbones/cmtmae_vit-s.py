# Our ViT-S/16 alone, for `mmpretrain.get_model`.
_base_ = "cmtmae_vit-b.py"

model = dict(backbone=dict(arch="deit-small"))
