# The paper's losses and teacher, continuing from MAE's published ViT-B. See docs/study.md.
_base_ = "cmtmae_vit-b_stage1.py"

model = dict(
    backbone=dict(init_cfg=dict(type="Pretrained", checkpoint="facebook/vit-mae-base")),
    # ours: the decoder is new, and a short run cannot train MAE's eight blocks.
    neck=dict(decoder_embed_dim=256, decoder_depth=2, decoder_num_heads=8),
)
train_dataloader = dict(batch_size=128)  # ours
train_cfg = dict(max_epochs=25)  # ours
optim_wrapper = dict(  # ours, as in _base_/adapt.py
    optimizer=dict(lr=2e-4),
    paramwise_cfg=dict(layer_decay=0.85, custom_keys={"neck.": dict(lr_mult=5)}),
)
auto_scale_lr = dict(enable=False)  # ours
