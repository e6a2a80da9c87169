# MAE's ablation: a decoder of 4 blocks.
_base_ = "../mae_vit-b.py"

model = dict(neck=dict(decoder_depth=4))
