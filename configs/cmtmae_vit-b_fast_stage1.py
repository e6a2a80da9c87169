# Stage 1 of the fast recipe, which goes beyond the paper. See docs/performance.md.
_base_ = ["cmtmae_vit-b_stage1.py", "_base_/fast.py"]

recipe = "fast"
model = _base_.fast_recipe.model
train_cfg = _base_.fast_recipe.train_cfg
optim_wrapper = _base_.fast_recipe.optim_wrapper
