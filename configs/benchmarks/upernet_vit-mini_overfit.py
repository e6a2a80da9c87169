# A check of the whole segmentation path: learn four photos by heart, and score on those four.
_base_ = "upernet_vit-mini_ade20k.py"

_photos = dict(data_prefix=_base_.train_dataloader.dataset.data_prefix, indices=4)
train_dataloader = dict(batch_size=4, dataset=_photos)
val_dataloader = test_dataloader = dict(dataset=_photos)
_base_.train_dataloader.dataset.pipeline[2].ratio_range = (1.0, 1.0)  # the random resize
del _base_.train_dataloader.dataset.pipeline[4:6]  # the flip and the colour changes
auto_scale_lr = dict(enable=False)
train_cfg = dict(max_iters=200)
