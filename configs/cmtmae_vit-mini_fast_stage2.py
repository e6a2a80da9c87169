# Stage 2 of the fast recipe, which goes beyond the paper. See docs/performance.md.
_base_ = ["cmtmae_vit-mini_stage2.py", "_base_/fast.py"]

recipe = "fast"
model = dict(stage1_from="work_dirs/cmtmae_vit-mini_fast_stage1", **_base_.fast_mini.model)
train_cfg = _base_.fast_mini.train_cfg
optim_wrapper = _base_.fast_mini.optim_wrapper
