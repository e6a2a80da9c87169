custom_imports = dict(imports=["cmtmae_mm"])
model = dict(
    backbone=dict(_delete_=True, type="mmpretrain.CMTMAEPyramid", encoder="run/encoder.safetensors")
)
