"""Files of timm and mmpretrain, against the networks that wrote them."""

import json

import mmpretrain
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmpretrain.models.utils import build_2d_sincos_position_embedding
from mmpretrain.registry import MODELS
from safetensors.torch import save_file
from torch.testing import assert_close

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.weights.config_text import parse_config
from tests.support import ARCH
from tests.weights.other_projects import (
    NARROW_HEADS,
    assert_tokens,
    backbone_from,
    save_bare,
    save_stock,
)


def describe_beside(path, **model_args):
    path.with_name("config.json").write_text(json.dumps({"model_args": model_args}))


@pytest.mark.parametrize(("width", "heads"), [(768, 12), (1152, 16), (1280, 16), (1408, 16)])
def test_a_bare_vit_has_the_heads_of_its_published_size(tmp_path, warnings, width, heads):
    vit = save_bare(tmp_path / "bare.pth", 16, width, heads)
    images = torch.randn(1, 3, 16, 16)
    assert_tokens(load_encoder(tmp_path / "bare.pth")(images), vit.forward_features(images))
    assert f"a grid of 2 x 2 patches, {heads} heads" in warnings()


@pytest.mark.parametrize(("is_moco", "heads"), [(True, 12), (False, 6)])
def test_a_bare_vit_s_is_told_from_mocos(tmp_path, is_moco, heads):
    file = tmp_path / "bare.pth"
    vit = save_bare(file, 32, 384, heads)
    vit.pos_embed.copy_(build_2d_sincos_position_embedding(4, 384, cls_token=True))
    if is_moco:
        vit.patch_embed.proj.bias.zero_()
    torch.save({"model": vit.state_dict()}, file)
    images = torch.randn(1, 3, 32, 32)
    assert_tokens(load_encoder(file)(images), vit.forward_features(images))


@pytest.mark.parametrize("name", ["bare.pth", "pytorch_model.bin"])
def test_the_heads_of_an_unpublished_size_are_asked_for(tmp_path, name):
    file = tmp_path / name
    vit = save_bare(file, width=96, heads=3)
    images = torch.randn(1, 3, 32, 32)
    for load in (load_encoder, backbone_from):
        with pytest.raises(UserError, match=r"(?s)how many attention heads.*num_heads"):
            load(file)
    expected = vit.forward_features(images)
    assert_tokens(backbone_from(file, arch=dict(num_heads=3), img_size=32)(images)[0], expected)
    describe_beside(file, num_heads=3)
    assert_tokens(load_encoder(file)(images), expected)
    describe_beside(file, num_heads=5)
    with pytest.raises(UserError, match="divides 96"):
        load_encoder(file)


def test_a_bare_grid_that_may_have_another_shape_is_asked_for(tmp_path):
    file = tmp_path / "bare.pth"
    vit = save_bare(file, (16, 64))
    images = torch.randn(1, 3, 16, 64)
    with pytest.raises(UserError, match="4 x 4 or 2 x 8"):
        backbone_from(file, img_size=(16, 64))
    with pytest.raises(UserError, match="4 x 4 or 2 x 8"):
        load_encoder(file, (16, 64))
    wide = backbone_from(file, img_size=(16, 64), arch=dict(position_grid=(2, 8)))
    assert_tokens(wide(images)[0], vit.forward_features(images))
    square = backbone_from(file, img_size=(16, 64), arch=dict(position_grid=(4, 4)))
    assert_tokens(square(images)[0], load_encoder(file)(images))
    describe_beside(file, img_size=[16, 64])
    assert_tokens(load_encoder(file)(images), vit.forward_features(images))


def test_a_bare_grid_that_is_no_square_is_asked_for(tmp_path):
    file = tmp_path / "bare.pth"
    vit = save_bare(file, (16, 24))
    images = torch.randn(1, 3, 16, 24)
    with pytest.raises(UserError, match=r"(?s)6 patch positions.*img_size"):
        load_encoder(file)
    describe_beside(file, img_size=[16, 24])
    assert_tokens(load_encoder(file)(images), vit.forward_features(images))


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(type="MoCoV3ViT", arch="mocov3-small", img_size=16),
        dict(norm_cfg=dict(type="LN", eps=0.01), layer_scale_init_value=0.5, qkv_bias=False),
        dict(pre_norm=True, layer_cfgs=dict(act_cfg=dict(type="mmpretrain.QuickGELU"))),
        dict(with_cls_token=False, norm_cfg=dict(type="LN")),
    ],
)
def test_a_checkpoints_own_config_gives_mmpretrains_tokens(tmp_path, warnings, options):
    vit = save_stock(tmp_path / "theirs.pth", **options)
    images = torch.randn(1, 3, *vit.img_size)
    assert_close(load_encoder(tmp_path / "theirs.pth")(images), vit(images)[0], atol=1e-3, rtol=0)
    assert "does not describe" not in warnings()


@settings(max_examples=12)
@given(rows=st.integers(1, 8), columns=st.integers(1, 8), heads=st.sampled_from([1, 2, 8]))
def test_any_grid_and_any_heads_of_a_config_are_used(tmp_path_factory, rows, columns, heads):
    file = tmp_path_factory.mktemp("grid") / "theirs.pth"
    size = (8 * rows, 8 * columns)
    vit = save_stock(file, img_size=size, arch=NARROW_HEADS | dict(num_heads=heads))
    images = torch.randn(1, 3, *size)
    assert_tokens(load_encoder(file)(images), vit(images)[0])
    assert_tokens(backbone_from(file, img_size=size)(images)[0], vit(images)[0])


def test_the_grid_of_a_class_that_is_not_mmpretrains_is_used(tmp_path):
    vit = save_bare(tmp_path / "a.pth", (16, 64))
    text = "model = dict(backbone=dict(type='MyViT', arch='own', img_size=(16, 64)))"
    torch.save({"meta": {"cfg": text}, "state_dict": vit.state_dict()}, tmp_path / "a.pth")
    images = torch.randn(1, 3, 16, 64)
    assert_tokens(load_encoder(tmp_path / "a.pth")(images), vit.forward_features(images))


def test_torchvisions_statistics_are_shares_already(tmp_path):
    inputs = dict(mean=[0.4, 0.5, 0.6], std=[0.2, 0.25, 0.3])
    save_stock(tmp_path / "a.pth", dict(img_norm_cfg=inputs))
    spec = load_encoder(tmp_path / "a.pth").spec
    assert dict(mean=list(spec.mean), std=list(spec.std)) == inputs


@pytest.mark.parametrize("shape", [(64, 3, 2, 8, 8), (64, 6, 8, 8), (64, 3, 8, 4)])
def test_other_patches_than_rgb_squares_are_refused_by_name(tmp_path, shape):
    state = save_bare(tmp_path / "a.pth").state_dict()
    torch.save(state | {"patch_embed.proj.weight": torch.zeros(shape)}, tmp_path / "a.pth")
    with pytest.raises(UserError, match="square patches of an RGB image"):
        load_encoder(tmp_path / "a.pth")


@pytest.mark.parametrize("to_rgb", [True, False])
def test_a_checkpoints_own_preprocessing_is_used(tmp_path, warnings, to_rgb):
    inputs = dict(mean=[100.0, 120.0, 140.0], std=[50.0, 60.0, 70.0], to_rgb=to_rgb)
    loader = dict(dataset=dict(pipeline=[dict(type="LoadImageFromFile")]))
    vit = save_stock(tmp_path / "a.pth", dict(data_preprocessor=inputs, train_dataloader=loader))
    rgb = torch.randint(0, 256, (1, 3, 32, 32), dtype=torch.uint8)
    preprocessor = MODELS.build(dict(type="ClsDataPreprocessor", **inputs))
    expected = vit(preprocessor({"inputs": rgb.flip(1)})["inputs"])[0]
    encoder = load_encoder(tmp_path / "a.pth")
    assert_tokens(encoder(encoder.normalise(rgb)), expected)
    assert not warnings()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (dict(layer_cfgs=dict(act_cfg=dict(type="ReLU"))), "act_cfg"),
        (dict(layer_cfgs=[dict(), dict(num_heads=2)]), "layer_cfgs"),
        (dict(patch_cfg=dict(stride=4)), "stride"),
    ],
)
def test_a_setting_that_the_backbone_cannot_follow_is_named(tmp_path, options, named):
    save_stock(tmp_path / "theirs.pth", **options)
    with pytest.raises(UserError, match=named):
        load_encoder(tmp_path / "theirs.pth")


def test_a_config_is_read_and_never_run(tmp_path):
    marker = tmp_path / "made"
    call = f"__import__('os').mkdir('{marker}')"
    text = f"import os\n{call}\nmodel = dict(a={call}, b=[(1, -2.5)], c=dict({{'.d': inf}}))"
    assert parse_config(text) == {"model": {"a": call, "b": [(1, -2.5)], "c": {".d": float("inf")}}}
    assert parse_config("model = dict(") == parse_config(None) == {}
    assert not marker.exists()


def test_get_model_compares_the_heads_of_a_checkpoints_config(tmp_path):
    arch = dict(embed_dims=192, num_layers=4, num_heads=6, feedforward_channels=768)
    save_stock(tmp_path / "theirs.pth", arch=arch, img_size=64)
    with pytest.raises(UserError, match="6 attention heads"):
        mmpretrain.get_model("cmtmae_vit-mini", pretrained=str(tmp_path / "theirs.pth"))


@pytest.mark.parametrize("form", ["file", "folder"])
def test_a_norm_after_the_mean_is_taken(tmp_path, form):
    source = tmp_path / "bare.pth"
    vit = save_bare(source, global_pool="avg")
    images = torch.randn(2, 3, 32, 32)
    if form == "folder":
        source = tmp_path
        sizes = dict(img_size=32, patch_size=8, embed_dim=64, depth=1, num_heads=1, mlp_ratio=0.25)
        config = dict(
            architecture="vit_tiny_patch16_224",
            model_args=sizes | dict(global_pool="avg"),
            pretrained_cfg=dict(input_size=[3, 32, 32], num_classes=1000, classifier="head"),
        )
        (source / "config.json").write_text(json.dumps(config))
        save_file(vit.state_dict(), source / "model.safetensors")
    tokens = vit.forward_features(images)
    pooling = backbone_from(source, img_size=32, out_type="avg_featmap", final_norm=False)
    assert_tokens(pooling(images)[0], vit.forward_head(tokens, pre_logits=True))
    assert_tokens(load_encoder(source)(images), vit.fc_norm(tokens))
    with pytest.raises(UserError, match=r"fc_norm.*final_norm=False"):
        backbone_from(source, img_size=32, out_type="avg_featmap")


@pytest.mark.parametrize("stages", [-1, 0, 1, 2])
def test_frozen_stages_freezes_what_mmpretrain_does(stages):
    options = dict(arch=ARCH, img_size=32, patch_size=8, out_type="avg_featmap")
    ours = CMTMAEViT(**options, frozen_stages=stages, learn_positions=True)
    theirs = MODELS.build(dict(type="VisionTransformer", frozen_stages=stages, **options))
    assert trainable(ours) == trainable(theirs)


def trainable(vit):
    return {name: parameter.requires_grad for name, parameter in vit.named_parameters()}
