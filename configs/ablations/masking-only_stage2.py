# Collaborative masking only: pixel targets under the attention-guided mask.
_base_ = "../cmtmae_vit-b_stage2.py"

model = dict(stage1_from="work_dirs/masking-only_stage1", head=dict(target="pixels"))
