# MAE's ablation: the encoder reads the mask tokens too.
_base_ = "../mae_vit-b.py"

model = dict(neck=dict(masks_in_encoder=True))
