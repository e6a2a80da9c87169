# Linear probe. MAE's recipe, with MILAN's rate.
_base_ = "../_base_/classification.py"

model = dict(
    backbone=dict(out_type="cls_token", frozen=True),
    neck=dict(type="ClsBatchNormNeck", input_features=768),
    head=dict(init_cfg=dict(type="TruncNormal", layer="Linear", std=0.01)),
)
train_dataloader = dict(batch_size=2048)  # 16,384 on 8 GPUs
optim_wrapper = dict(optimizer=dict(type="LARS", lr=3.2, momentum=0.9, weight_decay=0.0))
auto_scale_lr = dict(enable=True, base_batch_size=16384)
param_scheduler = dict(type="WarmupCosineLR", warmup=0.1, by_epoch=False)
