# Class folders: data_root/{train,val}/CLASS/. `--cfg-options data_root=...` counts the classes.
_base_ = "downstream.py"

default_scope = "mmpretrain"
data_root = "data/imagenet"

_crop = dict(interpolation="bicubic", backend="pillow")
train_dataloader = dict(
    num_workers=8,  # ours
    pin_memory=True,
    drop_last=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="ClassFolders",
        data_root=data_root,
        split="train",
        pipeline=[  # MAE
            dict(type="LoadAsDisplayed"),
            dict(type="RandomResizedCrop", scale=224, **_crop),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackInputs"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=128,  # ours
    num_workers=8,  # ours
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="ClassFolders",
        data_root=data_root,
        split="val",
        pipeline=[  # MAE
            dict(type="LoadAsDisplayed"),
            dict(type="ResizeEdge", scale=256, edge="short", **_crop),
            dict(type="CenterCrop", crop_size=224),
            dict(type="PackInputs"),
        ],
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="Accuracy", topk=(1, 5))  # MAE
test_evaluator = val_evaluator

model = dict(  # paper: ViT-B/16 on ImageNet-1K
    type="ImageClassifier",
    data_preprocessor=dict(num_classes=1000, to_rgb=True, **_base_.rgb_statistics),
    backbone=dict(
        type="CMTMAEViT",
        arch="b",
        img_size=224,
        patch_size=16,
        init_cfg=dict(
            type="Pretrained", checkpoint="work_dirs/cmtmae_vit-b_stage2/encoder.safetensors"
        ),
    ),
    head=dict(type="LinearClsHead", num_classes=1000, in_channels=768),
)
optim_wrapper = dict(type="GuardedOptimWrapper", constructor="LayerDecayConstructor")
train_cfg = dict(by_epoch=True, max_epochs=100, val_interval=1)  # MAE
val_cfg = dict()
test_cfg = dict()
default_hooks = dict(  # ours
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=2),
)
visualizer = dict(type="UniversalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
