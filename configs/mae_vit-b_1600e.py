# MAE's own ViT-B run, which is the baseline that the paper quotes.
_base_ = "mae_vit-b.py"

train_cfg = dict(max_epochs=1600)  # MAE
param_scheduler = dict(warmup=0.025)  # MAE: 40 epochs
