_base_ = ["cmtmae_vit-b.py", "../_base_/mini.py"]

model = dict(backbone=dict(_delete_=True, type="CMTMAEViT", img_size=64, **_base_.mini_backbone))
