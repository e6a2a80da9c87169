custom_hooks = [
    dict(metric='accuracy/top1', name='top-1', type='mmpretrain.FinetuneHook'),
]
custom_imports = dict(imports=[
    'cmtmae_mm',
])
default_hooks = dict(
    checkpoint=dict(interval=1, max_keep_ckpts=2, type='CheckpointHook'),
    visualization=dict(type='VisualizationHook'))
default_scope = 'mmpretrain'
env_cfg = dict(dist_cfg=dict(backend='nccl'))
find_unused_parameters = False
model = dict(
    backbone=dict(
        arch=dict(
            embed_dims=16, feedforward_channels=32, num_heads=2, num_layers=1),
        frozen_blocks=0,
        img_size=(
            32,
            32,
        ),
        init_cfg=dict(
            checkpoint='/tmp/v2/start.safetensors', type='Pretrained'),
        out_type='cls_token',
        patch_size=8,
        type='mmpretrain.CMTMAEViT'),
    data_preprocessor=dict(
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        num_classes=2,
        std=[
            58.395,
            57.12,
            57.375,
        ],
        to_rgb=True),
    head=dict(
        in_channels=16,
        init_cfg=dict(layer='Linear', std=2e-05, type='TruncNormal'),
        loss=dict(
            label_smooth_val=0.1, mode='original', type='LabelSmoothLoss'),
        num_classes=2,
        type='LinearClsHead'),
    neck=None,
    type='ImageClassifier')
optim_wrapper = dict(
    clip_grad=dict(max_norm=5.0),
    constructor='mmpretrain.LayerDecayConstructor',
    optimizer=dict(fused=True, lr=3e-05, type='AdamW', weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys=dict({'.head.': dict(lr_mult=33.333333333333336)}),
        layer_decay=0.85),
    type='mmpretrain.GuardedOptimWrapper')
param_scheduler = dict(
    by_epoch=False, type='mmpretrain.WarmupCosineLR', warmup=0.1)
randomness = dict(seed=0)
runner_type = 'mmpretrain.FinetuneRunner'
test_cfg = dict()
test_dataloader = dict(
    batch_size=4,
    collate_fn=dict(type='default_collate'),
    dataset=dict(
        ann_file='/tmp/v2/half_model/labels/val.json',
        pipeline=[
            dict(bands=None, range='type', type='mmpretrain.LoadAsDisplayed'),
            dict(
                backend='pillow',
                interpolation='bicubic',
                scale=(
                    32,
                    32,
                ),
                type='Resize'),
            dict(type='PackInputs'),
        ],
        test_mode=True,
        type='mmengine.dataset.BaseDataset'),
    num_workers=0,
    sampler=dict(shuffle=False, type='DefaultSampler'))
test_evaluator = dict(type='Accuracy')
test_pipeline = [
    dict(bands=None, range='type', type='mmpretrain.LoadAsDisplayed'),
    dict(
        backend='pillow',
        interpolation='bicubic',
        scale=(
            32,
            32,
        ),
        type='Resize'),
    dict(type='PackInputs'),
]
train_cfg = dict(by_epoch=True, max_epochs=2, val_interval=1)
train_dataloader = dict(
    batch_size=4,
    collate_fn=dict(type='default_collate'),
    dataset=dict(
        ann_file='/tmp/v2/half_model/labels/train.json',
        pipeline=[
            dict(bands=None, range='type', type='mmpretrain.LoadAsDisplayed'),
            dict(
                backend='pillow',
                interpolation='bicubic',
                scale=(
                    34,
                    34,
                ),
                type='Resize'),
            dict(crop_size=(
                32,
                32,
            ), type='RandomCrop'),
            dict(prob=0.5, type='RandomFlip'),
            dict(type='PackInputs'),
        ],
        test_mode=False,
        type='mmengine.dataset.BaseDataset'),
    num_workers=0,
    sampler=dict(shuffle=True, type='DefaultSampler'))
val_cfg = dict()
val_dataloader = dict(
    batch_size=4,
    collate_fn=dict(type='default_collate'),
    dataset=dict(
        ann_file='/tmp/v2/half_model/labels/val.json',
        pipeline=[
            dict(bands=None, range='type', type='mmpretrain.LoadAsDisplayed'),
            dict(
                backend='pillow',
                interpolation='bicubic',
                scale=(
                    32,
                    32,
                ),
                type='Resize'),
            dict(type='PackInputs'),
        ],
        test_mode=True,
        type='mmengine.dataset.BaseDataset'),
    num_workers=0,
    sampler=dict(shuffle=False, type='DefaultSampler'))
val_evaluator = dict(type='Accuracy')
visualizer = dict(
    type='UniversalVisualizer', vis_backends=[
        dict(type='LocalVisBackend'),
    ])
work_dir = '/tmp/v2/half_model/training'
