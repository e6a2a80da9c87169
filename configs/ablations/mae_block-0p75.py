# MAE's ablation: blocks that hide 75% of the patches.
_base_ = "../mae_vit-b.py"

model = dict(masker=dict(strategy="block", ratio=0.75))
