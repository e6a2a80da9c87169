# What all downstream configs share. Names carry their scope, since mmdet and mmseg read them too.
custom_imports = dict(imports=["cmtmae_mm"])
runner_type = "mmpretrain.StrictRunner"
env_cfg = dict(
    dist_cfg=dict(backend="nccl"),  # CPUs use gloo
    tf32=True,  # ours: fp32 training uses the tensor cores of Ampere and later GPUs
)
randomness = dict(seed=0)  # ours
resume = False
log_level = "INFO"
default_hooks = dict(param_scheduler=dict(type="ParamSchedulerHook"))

# MAE: the encoder's input is RGB with ImageNet's statistics.
rgb_statistics = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])
