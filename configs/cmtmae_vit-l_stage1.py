# Stage 1 for ViT-L/16. The teacher sees the crop at 196 px, which gives the same 14 x 14 grid.
_base_ = "cmtmae_vit-b_stage1.py"

model = dict(
    backbone=dict(arch="l"),  # paper
    target_generator=dict(model_name="ViT-L-14"),  # ours
)
# paper: 4096 in all, here on 8 GPUs.
train_dataloader = dict(batch_size=256)
optim_wrapper = dict(accumulative_counts=2)
