# MAE's ablation: pixel targets that are not standardised in each patch.
_base_ = "../mae_vit-b.py"

model = dict(head=dict(norm_pix=False))
