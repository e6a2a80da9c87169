"""Small seeded files as timm and mmpretrain write them."""

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS
from timm.models import VisionTransformer
from torch.testing import assert_close

from cmtmae_mm.models import CMTMAEViT
from tests.support import perturb

NARROW_HEADS = dict(embed_dims=64, num_layers=2, num_heads=4, feedforward_channels=32)


def sharpened(network):
    """Makes attention uneven. Fresh weights would hide wrong heads and wrong positions."""
    with torch.no_grad():
        for name, parameter in perturb(network, 0.02).named_parameters():
            if name.endswith("qkv.weight"):
                parameter.normal_(std=1.5 / parameter.shape[1] ** 0.5)
            elif name.endswith("pos_embed"):
                parameter.normal_(std=0.5)
    network.eval()  # mmpretrain's backbones return None from it
    return network.requires_grad_(False)


def save_bare(path, size=32, width=64, heads=1, **options):
    """Returns a timm ViT, whose tensors it saves without a config."""
    vit = VisionTransformer(
        size, 8, embed_dim=width, depth=1, num_heads=heads, mlp_ratio=0.25, **options
    )
    torch.save({"model": sharpened(vit).state_dict()}, path)
    return vit


def save_stock(path, config=None, **options):
    """Returns the backbone of an mmpretrain checkpoint, which gives all its tokens."""
    usual = dict(type="VisionTransformer", arch=NARROW_HEADS, img_size=32, patch_size=8)
    backbone = usual | {"out_type": "raw"} | options
    vit = sharpened(MODELS.build(backbone))
    text = Config(dict(model=dict(type="ImageClassifier", backbone=backbone), **config or {}))
    state = dict(vit.state_dict(prefix="backbone."))
    torch.save({"meta": {"cfg": text.pretty_text}, "state_dict": state}, path)
    return vit


def backbone_from(path, **options):
    backbone = CMTMAEViT(init_cfg=dict(type="Pretrained", checkpoint=str(path)), **options)
    backbone.init_weights()
    return backbone.eval()


def assert_tokens(tokens, expected):
    assert_close(tokens, expected, atol=2e-4, rtol=0)
