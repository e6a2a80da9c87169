_base_ = "../../configs/cmtmae_vit-mini_stage1.py"
custom_imports = dict(imports=["cmtmae_mm", "examples.torch_student"])

model = dict(backbone=dict(_delete_=True, type="TorchStudent", img_size=64, patch_size=8))
