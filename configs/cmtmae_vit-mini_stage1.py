# Stage 1 of the paper's method, small enough for a CPU. Every number here is ours.
_base_ = "cmtmae_vit-b_stage1.py"

model = dict(
    backbone=dict(img_size=64, arch="mini", patch_size=8),
    target_generator=dict(_delete_=True, type="ViTTeacher", name="facebook/dinov2-small"),
    neck=dict(decoder_embed_dim=128, decoder_depth=2, decoder_num_heads=4),
)
data_root = None  # the sample photos
train_dataloader = dict(batch_size=32, dataset=dict(data_root=data_root))
train_cfg = dict(max_epochs=5, log_interval=10)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
auto_scale_lr = dict(base_batch_size=64)
default_hooks = dict(monitor=dict(times=2, images=128, knn_images=2000), checkpoint=dict(minutes=2))
