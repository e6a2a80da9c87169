# Stage 1 of the fast recipe, which goes beyond the paper. Its numbers are in _base_/fast.py.
_base_ = ["cmtmae_vit-s_stage1.py", "_base_/fast.py"]

_base_.merge(_base_.fast.every_size)
del _base_.fast
