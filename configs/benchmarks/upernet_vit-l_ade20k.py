# BEiT v2: the learning rate and the layer decay. Ours: the blocks and the drop path.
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
optim_wrapper = dict(optimizer=dict(lr=4e-5), paramwise_cfg=dict(layer_decay=0.9))
