# The encoder alone, for `mmpretrain.get_model`. No teacher is built.
model = dict(
    type="EncoderClassifier",
    backbone=dict(type="CMTMAEViT", arch="b", img_size=224, patch_size=16),  # paper
    data_preprocessor=dict(  # MAE
        mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
    ),
)
# What `FeatureExtractor` reads: the centre crop of `cmtmae embed`.
test_dataloader = dict(
    dataset=dict(
        type="CustomDataset",
        pipeline=[  # MAE
            dict(type="LoadImageFromFile"),
            dict(type="ResizeEdge", scale=256, interpolation="bicubic", backend="pillow"),
            dict(type="CenterCrop", crop_size=224),
            dict(type="PackInputs"),
        ],
    )
)
