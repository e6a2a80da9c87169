# Ours: the blocks, the drop path and the layer decay, scaled to twice the depth.
_base_ = "upernet_vit-b_ade20k.py"

model = dict(
    backbone=dict(
        arch="l",
        out_indices=[7, 11, 15, 23],
        drop_path_rate=0.2,
        init_cfg=dict(checkpoint="work_dirs/cmtmae_vit-l_stage2/encoder.safetensors"),
    ),
    neck=dict(embed_dim=1024),
    decode_head=dict(in_channels=[1024] * 4, channels=1024),
    auxiliary_head=dict(in_channels=1024),
)
optim_wrapper = dict(paramwise_cfg=dict(layer_decay=0.85))
