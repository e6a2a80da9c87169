auto_scale_lr = dict(base_batch_size=64, enable=True)
custom_imports = dict(imports=[
    'cmtmae_mm',
])
data_root = '/tmp/v4/set/images'
default_hooks = dict(
    checkpoint=dict(keep=2, minutes=2, type='StepCheckpointHook'),
    damaged_images=dict(max_share=0.1, type='DamagedImagesHook'),
    momentum=dict(type='MomentumHook'),
    monitor=dict(
        images=128,
        knn_images=2000,
        report='/tmp/v4/half_run/report.html',
        times=1,
        type='MonitorHook',
        val_root=None),
    param_scheduler=dict(type='ParamSchedulerHook'),
    progress=dict(type='ProgressHook'),
    teacher_store=dict(folder=None, type='TeacherStoreHook'),
    whiten=dict(residual_scale=0.1, type='WhitenHook'))
default_scope = 'mmpretrain'
env_cfg = dict(dist_cfg=dict(backend='nccl'))
log_level = 'INFO'
model = dict(
    backbone=dict(
        arch=dict(
            embed_dims=16, feedforward_channels=32, num_heads=2, num_layers=1),
        img_size=(
            32,
            32,
        ),
        patch_size=8,
        type='CMTMAEViT',
        with_cp=False),
    compile_blocks='auto',
    data_preprocessor=dict(
        mean=(
            0.485,
            0.456,
            0.406,
        ),
        std=(
            0.229,
            0.224,
            0.225,
        ),
        type='BatchPreprocessor'),
    head=dict(
        distance='unit',
        target='features',
        terms=[
            dict(contrast=0.5, type='PooledTerm'),
        ],
        type='CMTMAEHead',
        visible_weight=1.0),
    masker=dict(
        predicted=0.16666666666666666,
        ratio=0.75,
        strategy='keep_sampled',
        type='CollaborativeMasker'),
    momentum_encoder=dict(momentum=0.9, type='MomentumEncoder'),
    neck=dict(
        decoder_depth=1,
        decoder_embed_dim=16,
        decoder_num_heads=2,
        type='CMTMAEDecoder'),
    stage=2,
    stage1_from='/tmp/v4/half_run/stage1',
    suit_mini=False,
    target_generator=dict(name='/tmp/v4/start.safetensors', type='ViTTeacher'),
    type='CMTMAE')
model_wrapper_cfg = dict(
    broadcast_buffers=False,
    gradient_as_bucket_view=True,
    type='MMDistributedDataParallel')
optim_wrapper = dict(
    accumulative_counts=1,
    constructor='LayerDecayConstructor',
    defer_check=True,
    optimizer=dict(
        betas=(
            0.9,
            0.95,
        ),
        fused=True,
        lr=0.0015,
        ns_steps=3,
        type='MuonAdamW',
        weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys=dict({'patch_embed.projection.weight': dict(muon=True)})),
    precision='fp32',
    type='GuardedOptimWrapper')
param_scheduler = dict(by_epoch=False, type='WarmupLinearLR', warmup=0.2)
randomness = dict(seed=0)
recipe = 'fast'
runner_type = 'mmpretrain.PretrainRunner'
train_cfg = dict(
    log_interval=1,
    max_epochs=6.0,
    store=dict(gib=2, mirror=True, shift=0.5, steps=50, times_seen=16),
    type='PretrainLoop')
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        area=(
            0.8,
            1.0,
        ),
        crops_per_image=None,
        data_root='/tmp/v4/set/images',
        flip=True,
        listing='/tmp/v4/half_run/images.npz',
        type='ImageCrops'),
    num_workers=None)
visualizer = dict(
    type='Visualizer', vis_backends=[
        dict(type='LocalVisBackend'),
    ])
work_dir = '/tmp/v4/half_run/stage2'
