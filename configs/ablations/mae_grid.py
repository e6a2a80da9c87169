# MAE's ablation: one patch of every four is visible.
_base_ = "../mae_vit-b.py"

model = dict(masker=dict(strategy="grid"))
