# What all pre-training configs share, which is the paper's recipe without its model.
# Numbers are marked as the paper's, MAE's or ours.
custom_imports = dict(imports=["cmtmae_mm"])
default_scope = "mmpretrain"
runner_type = "mmpretrain.PretrainRunner"
log_level = "INFO"
recipe = "paper"  # a name for the encoder's record of how it was made

data_root = "data/imagenet/train"  # any folder of images
train_dataloader = dict(
    # paper: 4096 in all, here on 8 GPUs. ViT-B's activations alone then take 23 GiB. A smaller
    # card splits it by itself; batch_size=128 with accumulative_counts=4 does so from the start.
    batch_size=512,
    num_workers=None,  # by the number of cores
    dataset=dict(type="ImageCrops", data_root=data_root, area=(0.2, 1.0), flip=True),  # MAE
)
train_cfg = dict(type="PretrainLoop", max_epochs=400, log_interval=20)  # ours: 400 a stage

optim_wrapper = dict(
    type="GuardedOptimWrapper",
    constructor="LayerDecayConstructor",
    precision="auto",
    defer_check=True,
    accumulative_counts=1,  # paper: see the batch above
    # paper: learning rate and weight decay. MAE: betas.
    optimizer=dict(type="AdamW", lr=1.5e-4, weight_decay=0.05, betas=(0.9, 0.95), fused=True),
)
auto_scale_lr = dict(enable=True, base_batch_size=256)  # MAE: the learning rate is per 256 images
param_scheduler = dict(type="WarmupCosineLR", warmup=0.1, by_epoch=False)  # MAE: 40 epochs

# ours: the hooks and their numbers.
# mmengine's hooks may be added. A LoggerHook reads the losses at each step, and waits for the GPU.
default_hooks = dict(
    param_scheduler=dict(type="ParamSchedulerHook"),
    momentum=dict(type="MomentumHook"),
    teacher_store=dict(type="TeacherStoreHook", folder=None),
    damaged_images=dict(type="DamagedImagesHook", max_share=0.1),
    progress=dict(type="ProgressHook"),
    monitor=dict(type="MonitorHook", val_root=None, times=10),
    checkpoint=dict(type="StepCheckpointHook", minutes=10, keep=2),
)
# Add dict(type="TensorboardVisBackend") or dict(type="WandbVisBackend").
visualizer = dict(type="Visualizer", vis_backends=[dict(type="LocalVisBackend")])
model_wrapper_cfg = dict(
    type="MMDistributedDataParallel", broadcast_buffers=False, gradient_as_bucket_view=True
)
env_cfg = dict(dist_cfg=dict(backend="nccl"))  # CPUs use gloo
randomness = dict(seed=0)  # ours
