_base_ = "linear_vit-b_in1k.py"

model = dict(
    backbone=dict(
        arch="l", init_cfg=dict(checkpoint="work_dirs/cmtmae_vit-l_stage2/encoder.safetensors")
    ),
    neck=dict(input_features=1024),
    head=dict(in_channels=1024),
)
optim_wrapper = dict(optimizer=dict(lr=1.28))  # MILAN
