# The baseline: MAE, with random masks and pixel targets, for as long as both stages together.
_base_ = "cmtmae_vit-b_stage1.py"

recipe = "mae"
model = dict(
    target_generator=None,
    masker=dict(strategy="random"),
    head=dict(target="pixels", norm_pix=True),  # MAE
)
train_cfg = dict(max_epochs=800)  # MAE's ablations
param_scheduler = dict(warmup=0.05)  # MAE: 40 epochs
