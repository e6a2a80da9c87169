# MAE's ablation: 50% of the patches hidden.
_base_ = "../mae_vit-b.py"

model = dict(masker=dict(ratio=0.5))
