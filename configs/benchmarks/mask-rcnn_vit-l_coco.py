_base_ = "mask-rcnn_vit-b_coco.py"

model = dict(
    backbone=dict(
        arch="l",
        global_blocks=[5, 11, 17, 23],  # ViTDet, as are the drop path and the layer decay
        drop_path_rate=0.4,
        with_cp=True,
        init_cfg=dict(checkpoint="work_dirs/cmtmae_vit-l_stage2/encoder.safetensors"),
    ),
    neck=dict(in_channels=1024),
)
optim_wrapper = dict(paramwise_cfg=dict(layer_decay=0.8))
