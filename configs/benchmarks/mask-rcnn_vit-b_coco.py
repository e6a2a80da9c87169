# Mask R-CNN on COCO. ViTDet's recipe, on mmdet's standard heads.
_base_ = "../_base_/downstream.py"

custom_imports = dict(imports=["cmtmae_mm", "cmtmae_mm.compat.mmcv_ops"])
default_scope = "mmdet"

_size = (1024, 1024)
_norm = dict(type="mmpretrain.LN2d", eps=1e-6)
_strides = [4, 8, 16, 32, 64]
_match = dict(type="MaxIoUAssigner", match_low_quality=True, ignore_iof_thr=-1)
_proposals = dict(max_per_img=1000, nms=dict(type="nms", iou_threshold=0.7), min_bbox_size=0)
_extract = dict(type="SingleRoIExtractor", out_channels=256, featmap_strides=_strides[:4])
model = dict(
    type="MaskRCNN",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        bgr_to_rgb=True,
        pad_mask=True,
        pad_size_divisor=1024,
        **_base_.rgb_statistics,
    ),
    backbone=dict(
        type="mmpretrain.WindowedViT",
        arch="b",
        img_size=1024,
        patch_size=16,
        window_size=14,
        global_blocks=[2, 5, 8, 11],
        drop_path_rate=0.1,
        init_cfg=dict(
            type="Pretrained", checkpoint="work_dirs/cmtmae_vit-b_stage2/encoder.safetensors"
        ),
    ),
    neck=dict(type="mmpretrain.SimplePyramid", in_channels=768, out_channels=256),
    rpn_head=dict(
        type="RPNHead",
        in_channels=256,
        feat_channels=256,
        num_convs=2,
        anchor_generator=dict(
            type="AnchorGenerator", scales=[8], ratios=[0.5, 1.0, 2.0], strides=_strides
        ),
        loss_bbox=dict(type="L1Loss"),
    ),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(roi_layer=dict(type="RoIAlign", output_size=7), **_extract),
        bbox_head=dict(
            type="Shared4Conv1FCBBoxHead",
            in_channels=256,
            conv_out_channels=256,
            fc_out_channels=1024,
            num_classes=80,
            norm_cfg=_norm,
            loss_bbox=dict(type="L1Loss"),
        ),
        mask_roi_extractor=dict(roi_layer=dict(type="RoIAlign", output_size=14), **_extract),
        mask_head=dict(
            type="FCNMaskHead",
            in_channels=256,
            conv_out_channels=256,
            num_classes=80,
            norm_cfg=_norm,
        ),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3, **_match),
            sampler=dict(
                type="RandomSampler", num=256, pos_fraction=0.5, add_gt_as_proposals=False
            ),
            allowed_border=-1,
            pos_weight=-1,
        ),
        rpn_proposal=dict(nms_pre=2000, **_proposals),
        rcnn=dict(
            assigner=dict(pos_iou_thr=0.5, neg_iou_thr=0.5, min_pos_iou=0.5, **_match),
            sampler=dict(type="RandomSampler", num=512, pos_fraction=0.25),
            mask_size=28,
            pos_weight=-1,
        ),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=1000, **_proposals),
        rcnn=dict(
            score_thr=0.05,
            nms=dict(type="nms", iou_threshold=0.5),
            max_per_img=100,
            mask_thr_binary=0.5,
        ),
    ),
)

data_root = "data/coco"
train_dataloader = dict(
    batch_size=4,  # 64 in all, on 8 GPUs with the accumulation below
    num_workers=8,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        type="CocoDataset",
        data_root=data_root,
        ann_file="annotations/instances_train2017.json",
        data_prefix=dict(img="train2017/"),
        filter_cfg=dict(filter_empty_gt=True, min_size=32),
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="RandomResize", scale=_size, ratio_range=(0.1, 2.0), keep_ratio=True),
            dict(type="RandomCrop", crop_size=_size, recompute_bbox=True, allow_negative_crop=True),
            dict(type="FilterAnnotations", min_gt_bbox_wh=(1e-2, 1e-2)),
            dict(type="PackDetInputs"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=2,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="CocoDataset",
        data_root=data_root,
        ann_file="annotations/instances_val2017.json",
        data_prefix=dict(img="val2017/"),
        test_mode=True,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="Resize", scale=_size, keep_ratio=True),
            dict(type="PackDetInputs"),
        ],
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(
    type="CocoMetric",
    ann_file=f"{data_root}/annotations/instances_val2017.json",
    metric=["bbox", "segm"],
)
test_evaluator = val_evaluator

_accumulation = 2  # mmengine counts micro-batches, so ViTDet's step counts are multiplied by it
optim_wrapper = dict(
    type="mmpretrain.GuardedOptimWrapper",
    constructor="mmpretrain.LayerDecayConstructor",
    accumulative_counts=_accumulation,
    optimizer=dict(type="AdamW", lr=1e-4, weight_decay=0.1, fused=True),
    paramwise_cfg=dict(layer_decay=0.7),
)
auto_scale_lr = dict(enable=True, base_batch_size=64)
train_cfg = dict(
    type="mmpretrain.QuickResumeLoop", max_iters=184_375 * _accumulation, val_interval=20_000
)
param_scheduler = dict(
    type="mmpretrain.WarmupStepLR",
    warmup=250 / 184_375,
    drops=[163_889 / 184_375, 177_546 / 184_375],
    by_epoch=False,
)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=5000, max_keep_ckpts=2),
    visualization=dict(type="DetVisualizationHook"),
)
visualizer = dict(type="DetLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
log_processor = dict(by_epoch=False, window_size=50)
