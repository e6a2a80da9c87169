# The alpha sweep. Every value starts from cmtmae_vit-b_stage1.py; both.py is 0.3.
_base_ = "../cmtmae_vit-b_stage2.py"

model = dict(alpha=0.9)  # ours
