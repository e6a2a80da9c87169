# The names that mmpretrain.get_model knows once cmtmae_mm is imported.
Models:
  - {Name: cmtmae_vit-b, Config: backbones/cmtmae_vit-b.py}
  - {Name: cmtmae_vit-l, Config: backbones/cmtmae_vit-l.py}
  - {Name: cmtmae_vit-mini, Config: backbones/cmtmae_vit-mini.py}
  - {Name: cmtmae_vit-s, Config: backbones/cmtmae_vit-s.py}
  - {Name: cmtmae_vit-b_fast_stage1, Config: cmtmae_vit-b_fast_stage1.py}
  - {Name: cmtmae_vit-b_fast_stage2, Config: cmtmae_vit-b_fast_stage2.py}
  - {Name: cmtmae_vit-b_stage1, Config: cmtmae_vit-b_stage1.py}
  - {Name: cmtmae_vit-b_stage2, Config: cmtmae_vit-b_stage2.py}
  - {Name: cmtmae_vit-l_stage1, Config: cmtmae_vit-l_stage1.py}
  - {Name: cmtmae_vit-l_stage2, Config: cmtmae_vit-l_stage2.py}
  - {Name: cmtmae_vit-mini_fast_stage1, Config: cmtmae_vit-mini_fast_stage1.py}
  - {Name: cmtmae_vit-mini_fast_stage2, Config: cmtmae_vit-mini_fast_stage2.py}
  - {Name: cmtmae_vit-mini_stage1, Config: cmtmae_vit-mini_stage1.py}
  - {Name: cmtmae_vit-mini_stage2, Config: cmtmae_vit-mini_stage2.py}
  - {Name: cmtmae_vit-s_stage1, Config: cmtmae_vit-s_stage1.py}
  - {Name: cmtmae_vit-s_stage2, Config: cmtmae_vit-s_stage2.py}
  - {Name: mae_vit-b, Config: mae_vit-b.py}
  - {Name: mae_vit-mini, Config: mae_vit-mini.py}
