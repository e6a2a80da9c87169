# The encoder alone, for `mmpretrain.get_model`. No teacher is built.
model = dict(
    type="ImageClassifier",
    backbone=dict(type="CMTMAEViT", arch="b", img_size=224, patch_size=16),
    data_preprocessor=dict(
        mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
    ),
)
