# Both parts: the method itself, after cmtmae_vit-b_stage1.py.
_base_ = "../cmtmae_vit-b_stage2.py"
