_base_ = "cmtmae_vit-b.py"

model = dict(backbone=dict(arch="deit-small"))
