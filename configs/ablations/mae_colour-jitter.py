# MAE's ablation: colour jitter after the crop, through a stock pipeline.
_base_ = "../mae_vit-b.py"

_bicubic = dict(backend="pillow", interpolation="bicubic")
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="CustomDataset",
        data_root=_base_.data_root,
        with_label=False,
        pipeline=[
            dict(type="LoadAsDisplayed"),
            dict(type="RandomResizedCrop", scale=224, crop_ratio_range=(0.2, 1.0), **_bicubic),
            dict(type="RandomFlip", prob=0.5),
            # ours: the strengths. Pillow's back end would warn at each image.
            dict(type="ColorJitter", brightness=0.4, contrast=0.4, saturation=0.4, backend="cv2"),
            dict(type="PackInputs"),
        ],
    )
)
