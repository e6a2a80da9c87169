# Neither part of the method: pixel MAE.
_base_ = "../mae_vit-b.py"
