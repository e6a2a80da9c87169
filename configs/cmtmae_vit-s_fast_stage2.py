# Stage 2 of the fast recipe, which goes beyond the paper. Its numbers are in _base_/fast.py.
_base_ = ["cmtmae_vit-s_stage2.py", "_base_/fast.py"]

_base_.merge(_base_.fast.every_size)
del _base_.fast

model = dict(stage1_from="work_dirs/cmtmae_vit-s_fast_stage1")
