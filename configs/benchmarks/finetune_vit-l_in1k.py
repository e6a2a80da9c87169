_base_ = "finetune_vit-b_in1k.py"

model = dict(
    backbone=dict(
        arch="l",
        drop_path_rate=0.2,
        init_cfg=dict(checkpoint="work_dirs/cmtmae_vit-l_stage2/encoder.safetensors"),
    ),
    head=dict(in_channels=1024),
)
optim_wrapper = dict(paramwise_cfg=dict(layer_decay=0.75))  # MAE
