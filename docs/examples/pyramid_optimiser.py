optim_wrapper = dict(
    _delete_=True,
    type="OptimWrapper",
    constructor="mmpretrain.LayerDecayConstructor",
    optimizer=dict(type="AdamW", lr=2e-4, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay=0.7),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [dict(type="mmpretrain.WarmupCosineLR", warmup=0.05, by_epoch=False)]
