# For a CPU. All changes are ours.
_base_ = "upernet_vit-b_ade20k.py"

_crop = (96, 96)
_scale = (384, 96)
model = dict(
    data_preprocessor=dict(size=_crop),
    backbone=dict(
        arch="mini",
        img_size=96,
        patch_size=8,
        out_indices=[0, 1, 2, 3],
        drop_path_rate=0.0,
        init_cfg=dict(checkpoint="work_dirs/cmtmae_vit-mini_stage2/encoder.safetensors"),
    ),
    neck=dict(embed_dim=192),
    decode_head=dict(in_channels=[192] * 4, channels=48),
    auxiliary_head=dict(in_channels=192, channels=48),
    test_cfg=dict(crop_size=_crop, stride=(64, 64)),
)
train_dataloader = val_dataloader = test_dataloader = dict(num_workers=0)
# The inherited resizes and crop, for the smaller size.
_base_.train_dataloader.dataset.pipeline[2].update(scale=_scale, ratio_range=(1.0, 1.25))
_base_.train_dataloader.dataset.pipeline[3].crop_size = _crop
_base_.val_dataloader.dataset.pipeline[1].scale = _scale
_base_.test_dataloader.dataset.pipeline[1].scale = _scale

optim_wrapper = dict(optimizer=dict(lr=2e-3))
auto_scale_lr = dict(base_batch_size=2)
train_cfg = dict(max_iters=500)
param_scheduler = dict(warmup=0.05)
default_hooks = dict(logger=dict(interval=10))
