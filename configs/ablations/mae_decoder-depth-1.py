# MAE's ablation: a decoder of 1 block.
_base_ = "../mae_vit-b.py"

model = dict(neck=dict(decoder_depth=1))
