# Collaborative targets only: feature targets under a random mask.
_base_ = "../cmtmae_vit-b_stage2.py"

model = dict(stage1_from="work_dirs/targets-only_stage1", masker=dict(strategy="random"))
