# Collaborative masking only: pixel targets under the attention-guided mask.
_base_ = "../cmtmae_vit-b_stage1.py"

model = dict(head=dict(target="pixels"))
