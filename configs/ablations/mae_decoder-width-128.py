# MAE's ablation: a decoder of width 128.
_base_ = "../mae_vit-b.py"

model = dict(neck=dict(decoder_embed_dim=128))
