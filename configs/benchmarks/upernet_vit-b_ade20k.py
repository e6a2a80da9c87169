# UPerNet on ADE20K. mmseg's recipe for MAE, with BEiT v2's learning rate, layer decay and drop
# path. Unlike mmseg's MAE, the backbone gains no relative position bias and no LayerScale.
_base_ = "../_base_/downstream.py"

custom_imports = dict(imports=["cmtmae_mm", "cmtmae_mm.compat.mmcv_ops"])
default_scope = "mmseg"

_crop = (512, 512)
_scale = (2048, 512)
_head = dict(num_classes=150, dropout_ratio=0.1, norm_cfg=dict(type="SyncBN"))
model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        bgr_to_rgb=True,
        size=_crop,
        seg_pad_val=255,
        test_cfg=dict(size_divisor=32),
        **_base_.rgb_statistics,
    ),
    backbone=dict(
        type="mmpretrain.CMTMAEViT",
        arch="b",
        img_size=512,
        patch_size=16,
        out_indices=[3, 5, 7, 11],
        out_type="featmap",
        learn_positions=True,
        drop_path_rate=0.15,
        init_cfg=dict(
            type="Pretrained", checkpoint="work_dirs/cmtmae_vit-b_stage2/encoder.safetensors"
        ),
    ),
    neck=dict(type="Feature2Pyramid", embed_dim=768, rescales=[4, 2, 1, 0.5]),
    decode_head=dict(
        type="UPerHead", in_channels=[768] * 4, in_index=[0, 1, 2, 3], channels=768, **_head
    ),
    auxiliary_head=dict(
        type="FCNHead",
        in_channels=768,
        in_index=2,
        channels=256,
        num_convs=1,
        concat_input=False,
        loss_decode=dict(type="CrossEntropyLoss", loss_weight=0.4),
        **_head,
    ),
    test_cfg=dict(mode="slide", crop_size=_crop, stride=(341, 341)),
)

data_root = "data/ade/ADEChallengeData2016"  # ADE20KDataset ignores label 0
train_dataloader = dict(
    batch_size=2,  # 16 on 8 GPUs
    num_workers=4,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        type="ADE20KDataset",
        data_root=data_root,
        data_prefix=dict(img_path="images/training", seg_map_path="annotations/training"),
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="RandomResize", scale=_scale, ratio_range=(0.5, 2.0), keep_ratio=True),
            dict(type="RandomCrop", crop_size=_crop, cat_max_ratio=0.75),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PhotoMetricDistortion"),
            dict(type="PackSegInputs"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=4,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="ADE20KDataset",
        data_root=data_root,
        data_prefix=dict(img_path="images/validation", seg_map_path="annotations/validation"),
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="Resize", scale=_scale, keep_ratio=True),
            dict(type="LoadAnnotations"),  # after the resize, so that the truth keeps its size
            dict(type="PackSegInputs"),
        ],
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="IoUMetric", iou_metrics=["mIoU"])
test_evaluator = val_evaluator

optim_wrapper = dict(
    type="mmpretrain.GuardedOptimWrapper",
    constructor="mmpretrain.LayerDecayConstructor",
    optimizer=dict(type="AdamW", lr=5e-5, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(layer_decay=0.75),
)
auto_scale_lr = dict(enable=True, base_batch_size=16)
train_cfg = dict(type="mmpretrain.QuickResumeLoop", max_iters=160_000, val_interval=16_000)
param_scheduler = dict(type="mmpretrain.WarmupLinearLR", warmup=1500 / 160_000, by_epoch=False)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=4000, max_keep_ckpts=2),
    visualization=dict(type="SegVisualizationHook"),
)
visualizer = dict(type="SegLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
log_processor = dict(by_epoch=False)
