# Collaborative targets only: feature targets under a random mask.
_base_ = "../cmtmae_vit-b_stage2.py"

stage1_from = "work_dirs/targets-only_stage1"
model = dict(masker=dict(strategy="random"))
