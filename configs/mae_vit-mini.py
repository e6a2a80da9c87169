# The baseline: MAE, with random masks and pixel targets, for as long as both stages together.
_base_ = "cmtmae_vit-mini_stage1.py"

recipe = "mae"
model = dict(
    target_generator=None,
    masker=dict(strategy="random"),
    head=dict(target="pixels", norm_pix=True),  # MAE
)
train_cfg = dict(max_epochs=10)  # ours
param_scheduler = dict(warmup=0.05)  # MAE: the same share
