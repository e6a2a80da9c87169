custom_hooks = [
    dict(metric='mIoU', name='mIoU', type='mmpretrain.FinetuneHook'),
]
custom_imports = dict(imports=[
    'cmtmae_mm',
])
default_hooks = dict(
    checkpoint=dict(interval=6, max_keep_ckpts=2, type='CheckpointHook'),
    visualization=dict(interval=1, type='SegVisualizationHook'))
default_scope = 'mmseg'
env_cfg = dict(dist_cfg=dict(backend='nccl'), tf32=True)
find_unused_parameters = True
mask_values = dict(
    by_colour=False, numbers=[
        0,
        1,
    ], values=[
        0,
        255,
    ])
model = dict(
    backbone=dict(
        arch=dict(
            embed_dims=16, feedforward_channels=32, num_heads=2, num_layers=1),
        frozen_blocks=1,
        img_size=(
            32,
            32,
        ),
        init_cfg=dict(
            checkpoint='/tmp/v4/start.safetensors', type='Pretrained'),
        out_channels=[
            8,
            8,
            8,
            8,
        ],
        patch_size=8,
        type='mmpretrain.CMTMAEPyramid'),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        size=(
            64,
            64,
        ),
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='SegDataPreProcessor'),
    decode_head=dict(
        channels=8,
        in_channels=[
            8,
            8,
            8,
            8,
        ],
        in_index=[
            0,
            1,
            2,
            3,
        ],
        loss_decode=[
            dict(avg_non_ignore=True, type='CrossEntropyLoss'),
            dict(type='mmpretrain.MeanIoULoss'),
        ],
        norm_cfg=dict(num_groups=8, type='GN'),
        num_classes=2,
        type='SegformerHead'),
    neck=dict(
        in_channels=[
            8,
            8,
            8,
            8,
        ],
        norm_cfg=dict(num_groups=8, type='GN'),
        num_outs=5,
        out_channels=8,
        type='FPN'),
    test_cfg=dict(mode='whole'),
    type='EncoderDecoder')
optim_wrapper = dict(
    clip_grad=dict(max_norm=5.0),
    constructor='mmpretrain.LayerDecayConstructor',
    optimizer=dict(
        fused=True,
        lr=0.0001,
        ns_steps=3,
        type='mmpretrain.MuonAdamW',
        weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys=dict({
            '.backbone.': dict(muon=False),
            '.backbone.pyramid.': dict(lr_mult=50.0, muon=True),
            '.decode_head.': dict(lr_mult=50.0, muon=True),
            '.decode_head.conv_seg.': dict(lr_mult=10.0),
            '.neck.': dict(lr_mult=50.0, muon=True)
        }),
        layer_decay=0.85),
    precision='auto',
    type='mmpretrain.GuardedOptimWrapper')
param_scheduler = dict(
    by_epoch=False, type='mmpretrain.WarmupCosineLR', warmup=0.1)
photo_sizes = dict(
    largest=(
        64,
        80,
    ), median=(
        64,
        80,
    ))
randomness = dict(seed=0)
runner_type = 'mmpretrain.FinetuneRunner'
test_cfg = dict()
test_dataloader = dict(
    batch_size=1,
    dataset=dict(
        ann_file='/tmp/v4/half_model/labels/val.json',
        metainfo=dict(palette=[
            (
                0,
                0,
                0,
            ),
            (
                128,
                0,
                0,
            ),
        ]),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(bands=None, range='type', type='mmpretrain.LoadAsDisplayed'),
            dict(
                backend='pillow',
                interpolation='bicubic',
                keep_ratio=False,
                scale=(
                    64,
                    64,
                ),
                type='Resize'),
            dict(type='LoadAnnotations'),
            dict(type='PackSegInputs'),
        ],
        test_mode=True,
        type='mmengine.dataset.BaseDataset'),
    num_workers=0,
    sampler=dict(shuffle=False, type='DefaultSampler'))
test_evaluator = dict(type='IoUMetric')
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(bands=None, range='type', type='mmpretrain.LoadAsDisplayed'),
    dict(
        backend='pillow',
        interpolation='bicubic',
        keep_ratio=False,
        scale=(
            64,
            64,
        ),
        type='Resize'),
    dict(type='LoadAnnotations'),
    dict(type='PackSegInputs'),
]
train_cfg = dict(by_epoch=True, max_epochs=48, val_interval=6)
train_dataloader = dict(
    batch_size=2,
    dataset=dict(
        ann_file='/tmp/v4/half_model/labels/train.json',
        metainfo=dict(palette=[
            (
                0,
                0,
                0,
            ),
            (
                128,
                0,
                0,
            ),
        ]),
        pipeline=[
            dict(bands=None, range='type', type='mmpretrain.LoadAsDisplayed'),
            dict(type='LoadAnnotations'),
            dict(
                backend='pillow',
                interpolation='bicubic',
                keep_ratio=False,
                ratio_range=(
                    1.0,
                    1.3,
                ),
                scale=(
                    64,
                    64,
                ),
                type='RandomResize'),
            dict(crop_size=(
                64,
                64,
            ), type='RandomCrop'),
            dict(prob=0.5, type='RandomFlip'),
            dict(type='PackSegInputs'),
        ],
        test_mode=False,
        type='mmengine.dataset.BaseDataset'),
    num_workers=0,
    sampler=dict(shuffle=True, type='DefaultSampler'))
val_cfg = dict()
val_dataloader = dict(
    batch_size=1,
    dataset=dict(
        ann_file='/tmp/v4/half_model/labels/val.json',
        metainfo=dict(palette=[
            (
                0,
                0,
                0,
            ),
            (
                128,
                0,
                0,
            ),
        ]),
        pipeline=[
            dict(bands=None, range='type', type='mmpretrain.LoadAsDisplayed'),
            dict(
                backend='pillow',
                interpolation='bicubic',
                keep_ratio=False,
                scale=(
                    64,
                    64,
                ),
                type='Resize'),
            dict(type='LoadAnnotations'),
            dict(type='PackSegInputs'),
        ],
        test_mode=True,
        type='mmengine.dataset.BaseDataset'),
    num_workers=0,
    sampler=dict(shuffle=False, type='DefaultSampler'))
val_evaluator = dict(type='IoUMetric')
visualizer = dict(
    type='SegLocalVisualizer', vis_backends=[
        dict(type='LocalVisBackend'),
    ])
work_dir = '/tmp/v4/half_model/training'
