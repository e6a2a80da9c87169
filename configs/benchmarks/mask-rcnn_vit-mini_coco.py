# For a CPU. All changes are ours. Patches of 8 halve every stride.
_base_ = "mask-rcnn_vit-b_coco.py"

_size = (256, 256)
_width = 32
_strides = [2, 4, 8, 16, 32]
_extract = dict(out_channels=_width, featmap_strides=_strides[:4], finest_scale=28)
_head = dict(in_channels=_width, conv_out_channels=_width)
model = dict(
    data_preprocessor=dict(pad_size_divisor=32),
    backbone=dict(
        arch="mini",
        img_size=256,
        patch_size=8,
        window_size=8,
        global_blocks=[3],
        drop_path_rate=0.0,
        init_cfg=dict(checkpoint="work_dirs/cmtmae_vit-mini_stage2/encoder.safetensors"),
    ),
    neck=dict(in_channels=192, out_channels=_width),
    rpn_head=dict(
        in_channels=_width, feat_channels=_width, anchor_generator=dict(strides=_strides)
    ),
    roi_head=dict(
        bbox_roi_extractor=_extract,
        bbox_head=dict(fc_out_channels=256, **_head),
        mask_roi_extractor=_extract,
        mask_head=_head,
    ),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=300, max_per_img=200), rcnn=dict(sampler=dict(num=96))
    ),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=200)),
)
train_dataloader = dict(batch_size=2, num_workers=0)
val_dataloader = test_dataloader = dict(num_workers=0)
# The inherited resizes and crop, for the smaller size.
_base_.train_dataloader.dataset.pipeline[3].update(scale=_size, ratio_range=(0.8, 1.25))
_base_.train_dataloader.dataset.pipeline[4].crop_size = _size
_base_.val_dataloader.dataset.pipeline[1].scale = _size
_base_.test_dataloader.dataset.pipeline[1].scale = _size

optim_wrapper = dict(accumulative_counts=1, optimizer=dict(lr=1e-3))
auto_scale_lr = dict(base_batch_size=2)
train_cfg = dict(max_iters=500)
param_scheduler = dict(warmup=0.05)
default_hooks = dict(logger=dict(interval=10))
