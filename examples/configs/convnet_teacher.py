_base_ = "../../configs/cmtmae_vit-mini_stage1.py"
custom_imports = dict(imports=["cmtmae_mm", "examples.convnet_teacher"])

model = dict(target_generator=dict(_delete_=True, type="ConvNetTeacher"))
