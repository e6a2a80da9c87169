# Stage 1 of the fast recipe, which goes beyond the paper. Its numbers are in _base_/fast.py.
_base_ = ["cmtmae_vit-mini_stage1.py", "_base_/fast.py"]

_base_.merge(_base_.fast.every_size)
_base_.merge(_base_.fast.mini)
del _base_.fast
