# Stage 2 of the fast recipe, which goes beyond the paper. See docs/performance.md.
_base_ = ["cmtmae_vit-b_stage2.py", "_base_/fast.py"]

model = dict(stage1_from="work_dirs/cmtmae_vit-b_fast_stage1", **_base_.fast["b"])
# Four masks an image: a quarter of the images and epochs gives as many masked views and steps.
train_dataloader = dict(batch_size=128)
train_cfg = dict(max_epochs=100)
auto_scale_lr = dict(base_batch_size=64)
