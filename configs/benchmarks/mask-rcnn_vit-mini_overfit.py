# A check of the whole detection path: learn four photos by heart, and score on those four.
_base_ = "mask-rcnn_vit-mini_coco.py"

_photos = dict(
    ann_file="annotations/instances_train2017.json",
    data_prefix=dict(img="train2017/"),
    indices=4,
    filter_cfg=None,
)
_resize = dict(type="Resize", scale=(256, 256), keep_ratio=True)
_load = _base_.train_dataloader.dataset.pipeline[:2]  # the photo and its annotations
_facts = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "instances")
_pipeline = [*_load, _resize, dict(type="PackDetInputs", meta_keys=_facts)]
train_dataloader = dict(batch_size=1, dataset=dict(pipeline=_pipeline, **_photos))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=_pipeline, **_photos))
val_evaluator = test_evaluator = dict(ann_file=None)  # the truth comes with the photos
auto_scale_lr = dict(enable=False)
train_cfg = dict(max_iters=600)
