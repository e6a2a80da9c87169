# For a CPU. All changes are ours.
_base_ = "linear_vit-b_in1k.py"

model = dict(
    data_preprocessor=dict(num_classes=10),
    backbone=dict(
        img_size=64,
        init_cfg=dict(checkpoint="work_dirs/cmtmae_vit-mini_stage2/encoder.safetensors"),
        arch="mini",
        patch_size=8,
    ),
    neck=dict(input_features=192),
    head=dict(num_classes=10, in_channels=192),
)
data_root = "data/imagenette"
_loader = dict(batch_size=64, num_workers=0, pin_memory=False, dataset=dict(data_root=data_root))
train_dataloader = val_dataloader = test_dataloader = _loader
# The inherited crops and resizes, for 64 px.
_base_.train_dataloader.dataset.pipeline[1].update(scale=64, crop_ratio_range=(0.35, 1.0))
for _pipeline in (_base_.val_dataloader.dataset.pipeline, _base_.test_dataloader.dataset.pipeline):
    _pipeline[1].scale = 73
    _pipeline[2].crop_size = 64

train_cfg = dict(max_epochs=3, val_interval=3)
optim_wrapper = dict(optimizer=dict(lr=3.2))
auto_scale_lr = dict(base_batch_size=64)
