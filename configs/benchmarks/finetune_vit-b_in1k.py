# Fine-tuning. MAE's recipe, with MILAN's rate.
_base_ = "../_base_/classification.py"

model = dict(
    backbone=dict(
        out_type="avg_featmap", final_norm=False, learn_positions=True, drop_path_rate=0.1
    ),
    head=dict(
        loss=dict(type="LabelSmoothLoss", label_smooth_val=0.1, mode="original"),
        init_cfg=dict(type="TruncNormal", layer="Linear", std=2e-5),
    ),
    train_cfg=dict(augments=[dict(type="Mixup", alpha=0.8), dict(type="CutMix", alpha=1.0)]),
)
_bgr_mean = _base_.rgb_statistics["mean"][::-1]
_bgr_std = _base_.rgb_statistics["std"][::-1]
train_dataloader = dict(
    batch_size=128,  # 1,024 on 8 GPUs
    dataset=dict(
        pipeline=[
            *_base_.train_dataloader.dataset.pipeline[:-1],  # all but PackInputs
            dict(
                type="RandAugment",
                policies="timm_increasing",
                num_policies=2,
                total_level=10,
                magnitude_level=9,
                magnitude_std=0.5,
                hparams=dict(
                    pad_val=[round(level) for level in _bgr_mean], interpolation="bicubic"
                ),
            ),
            dict(
                type="RandomErasing",
                erase_prob=0.25,
                mode="rand",
                max_area_ratio=1 / 3,
                fill_color=_bgr_mean,
                fill_std=_bgr_std,
            ),
            dict(type="PackInputs"),
        ]
    ),
)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=4e-4, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(layer_decay=0.65),
)
auto_scale_lr = dict(enable=True, base_batch_size=1024)
param_scheduler = dict(type="WarmupCosineLR", warmup=0.05, by_epoch=False)
