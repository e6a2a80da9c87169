# Collaborative targets only: feature targets under a random mask.
_base_ = "../cmtmae_vit-b_stage1.py"

model = dict(masker=dict(strategy="random"))
