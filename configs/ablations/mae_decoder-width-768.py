# MAE's ablation: a decoder of width 768.
_base_ = "../mae_vit-b.py"

model = dict(neck=dict(decoder_embed_dim=768))
