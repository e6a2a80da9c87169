# Stage 1 of the fast recipe, which goes beyond the paper. See docs/performance.md.
_base_ = ["cmtmae_vit-mini_stage1.py", "_base_/fast.py"]

model = _base_.fast["mini"]
