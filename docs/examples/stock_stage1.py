_base_ = "mmpretrain::mae/mae_vit-base-p16_8xb512-amp-coslr-300e_in1k.py"
custom_imports = dict(imports=["cmtmae_mm"])

model = dict(
    _delete_=True,
    type="CMTMAE",
    stage=1,
    backbone=dict(type="CMTMAEViT", arch="b", img_size=224, patch_size=16),
    target_generator=dict(type="CLIPTeacher", model_name="ViT-B-16", pretrained="openai"),
)
# A `mmpretrain::` base adds a key to this one that mmengine's loader does not take.
train_dataloader = dict(collate_fn=dict(_delete_=True, type="default_collate"))
