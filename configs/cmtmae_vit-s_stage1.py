# Stage 1 of the paper's method for ViT-S/16 on one GPU. Every number here is ours.
_base_ = "cmtmae_vit-b_stage1.py"

model = dict(
    backbone=dict(arch="deit-small"),  # 12 blocks of width 384
    target_generator=dict(_delete_=True, type="ViTTeacher", name="facebook/dinov2-small"),
    neck=dict(decoder_embed_dim=256, decoder_depth=4, decoder_num_heads=8),
)
train_dataloader = dict(batch_size=256)
train_cfg = dict(max_epochs=100)
optim_wrapper = dict(optimizer=dict(lr=5e-4))
