# MAE's ViT-H/14, for 1,600 epochs.
_base_ = "mae_vit-b_1600e.py"

model = dict(backbone=dict(arch="h", patch_size=14))  # MAE
# MAE: 4096 in all, here on 8 GPUs.
train_dataloader = dict(batch_size=128)
optim_wrapper = dict(accumulative_counts=4)
