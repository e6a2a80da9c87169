_base_ = "../../configs/cmtmae_vit-mini_stage1.py"
custom_imports = dict(imports=["cmtmae_mm", "examples.edge_masker"])

model = dict(masker=dict(_delete_=True, type="EdgeMasker", power=0.5))
