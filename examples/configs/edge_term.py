_base_ = "../../configs/cmtmae_vit-mini_stage1.py"
custom_imports = dict(imports=["cmtmae_mm", "examples.edge_term"])

model = dict(head=dict(terms=[dict(type="EdgeTerm", weight=0.5)]))
