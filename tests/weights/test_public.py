"""Public ViTs as encoders, against their own libraries."""

import json
import socket

import numpy as np
import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from mmengine.runner import load_checkpoint
from mmpretrain.registry import MODELS
from safetensors.torch import load_file
from torch.testing import assert_close

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.weights.encoder_file import read_encoder, write_encoder
from cmtmae_mm.weights.exports import export_encoder
from tests.support import ARCH, assert_same_bits, centre_crop
from tests.weights import public_models as public

KINDS = ["vit", "dinov2", "dinov2_with_registers", "clip", "siglip"]
FORMS = {
    "transformers": (public.save_transformers, lambda f, x: public.transformers_forward(f, x)[0]),
    "timm": (public.save_timm, lambda f, x: public.timm_model(f, x.shape[2:]).forward_features(x)),
    "open_clip": (public.save_open_clip, public.open_clip_forward),
}
MODELS_BY_FORM = [
    *(("transformers", kind) for kind in (*KINDS, "vit_mae")),
    *(("timm", kind) for kind in (*KINDS, "embedded_registers")),
    *(("open_clip", kind) for kind in ("clip", "siglip")),
]


def assert_tokens(found, expected):
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("form", "kind"), MODELS_BY_FORM)
def test_tokens_equal_the_librarys_at_any_size_and_after_saving(tmp_path, form, kind):
    save, forward = FORMS[form]
    folder = save(tmp_path / "model", kind)
    write_encoder(tmp_path / "ours.safetensors", read_encoder(folder))
    assert load_encoder(folder).spec.image_size == (32, 32)
    for size in ((32, 32), (16, 16), (24, 48)):
        images = torch.randn(2, 3, *size)
        expected = forward(folder, images)
        for encoder in (load_encoder(folder, size), load_encoder(tmp_path / "ours.safetensors")):
            assert_tokens(encoder(images), expected)


@pytest.mark.parametrize(("form", "kind"), MODELS_BY_FORM)
def test_exports_keep_the_model_type_and_read_back(tmp_path, form, kind):
    pytest.importorskip("transformers")
    encoder, images = (
        load_encoder(FORMS[form][0](tmp_path / "model", kind), 16),
        torch.randn(2, 3, 16, 16),
    )
    for to in ("timm", "transformers"):
        export_encoder(encoder, to, tmp_path / to)
        again = load_encoder(tmp_path / to)
        assert (again.spec.mean, again.spec.image_size) == (encoder.spec.mean, (16, 16))
        # timm's configs cannot give transformers' epsilon of 1e-12.
        atol = 1e-3 if to == "timm" and encoder.spec.variant.eps < 1e-6 else 1e-4
        for tokens in (again(images), FORMS[to][1](tmp_path / to, images)):
            assert_close(tokens, encoder(images), atol=atol, rtol=0)
    written = json.loads((tmp_path / "transformers/config.json").read_text())["model_type"]
    assert written.removesuffix("_vision_model") == kind.replace("embedded", "dinov2_with")


@pytest.mark.parametrize(
    ("name", "other_size"),
    [
        ("facebook/dinov2-small", (112, 154)),
        ("facebook/vit-mae-base", (64, 96)),
        ("google/vit-base-patch16-224", (64, 96)),
        ("google/siglip-base-patch16-224", (64, 96)),
    ],
)
def test_real_models_equal_transformers(name, other_size, photos):
    try:
        hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    # In fp32, SigLIP's own rounding is 2e-4, and differs between kernels.
    encoder = load_encoder(name).requires_grad_(False).double()
    assert encoder.spec.image_size == (224, 224)
    for size in ((224, 224), other_size):
        images = encoder.normalise(centre_crop(photos / "cat/0.jpg", size)[None]).double()
        assert_tokens(encoder(images), public.transformers_forward(name, images)[0])


def test_our_own_export_is_still_an_encoder_trained_from_scratch(trained, tmp_path):
    pytest.importorskip("transformers")
    for to in ("timm", "transformers"):
        export_encoder(load_encoder(trained), to, tmp_path / to)
        for source in (tmp_path / to, tmp_path / to / "model.safetensors"):
            assert read_encoder(source).spec == read_encoder(trained).spec
            assert_same_bits(read_encoder(source).state, read_encoder(trained).state)


def test_weights_in_torchs_format_and_in_shards(tmp_path):
    folder = public.save_transformers(tmp_path, "clip")
    expected, state = read_encoder(folder).state, load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"{index % 2}.bin" for index, name in enumerate(state)}
    for shard in ("0.bin", "1.bin"):
        torch.save({k: v for k, v in state.items() if shards[k] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same_bits(read_encoder(folder).state, expected)


@pytest.mark.parametrize(
    ("form", "kind", "named"),
    [
        ("transformers", "dinov3", "DINOv3ViTModel"),
        ("transformers", "swiglu", "SwiGLU"),
        ("timm", "eva", "Eva"),
        ("timm", "qk_norm", "attn.k_norm"),
    ],
)
def test_what_the_backbone_cannot_hold_is_refused_by_name(tmp_path, form, kind, named):
    with pytest.raises(UserError, match=f"cannot hold .*{named}"):
        load_encoder(FORMS[form][0](tmp_path, kind))


@pytest.mark.parametrize("kind", ["dinov2_with_registers", "siglip"])
def test_embed_pools_only_the_patches_at_the_size_given(tmp_path, photos, kind, cmtmae, refused):
    folder, out = public.save_transformers(tmp_path / "model", kind), tmp_path / "out.npz"
    cmtmae("embed", folder, photos, "-o", out, "--image-size", "16x24")
    pixels = centre_crop(photos / "astronaut/0.jpg", (16, 24))[None] / 255
    images = (pixels - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / torch.tensor(
        [0.2, 0.3, 0.4]
    ).view(3, 1, 1)
    expected = public.transformers_forward(folder, images)[0][0, -6:].mean(0)
    np.testing.assert_allclose(np.load(out)["features"][0], expected, atol=1e-4)
    if kind == "siglip":
        assert "no class token" in refused("embed", folder, photos, "-o", out, "--pool", "cls")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backbone", ["CMTMAEViT", "WindowedViT"])
def test_init_cfg_supplies_the_architecture(tmp_path, kind, backbone):
    folder = public.save_transformers(tmp_path, kind)
    config = dict(type=backbone, img_size=48, out_type="featmap")
    config |= dict(window_size=0) if backbone == "WindowedViT" else {}
    vit = MODELS.build(config | dict(init_cfg=dict(type="Pretrained", checkpoint=str(folder))))
    vit.init_weights()
    images = torch.randn(1, 3, 48, 48)
    expected = public.transformers_forward(folder, images)[0][:, -36:].mT.unflatten(2, (6, 6))
    assert_tokens(vit(images)[0], expected)


def test_a_config_that_contradicts_its_encoder_is_told_what_to_say(tmp_path):
    init_cfg = dict(type="Pretrained", checkpoint=str(public.save_transformers(tmp_path, "clip")))
    for options in (dict(patch_size=16), dict(arch=dict(activation="gelu"))):
        with pytest.raises(UserError, match=r"patch_size=8 and arch=.*quick_gelu"):
            CMTMAEViT(img_size=32, init_cfg=init_cfg, **options).init_weights()


def test_a_checkpoint_supplies_the_parts_when_an_inferencer_drops_init_cfg(tmp_path):
    init_cfg = dict(type="Pretrained", checkpoint=str(public.save_transformers(tmp_path, "dinov2")))
    backbone = dict(
        type="CMTMAEViT", arch=ARCH | dict(feedforward_channels=128), img_size=32, patch_size=8
    )
    trained, fresh = (
        MODELS.build(dict(type="ImageClassifier", backbone=backbone | dict(init_cfg=start)))
        for start in (init_cfg, None)
    )
    trained.init_weights()
    torch.save({"state_dict": trained.state_dict()}, tmp_path / "epoch_1.pth")
    load_checkpoint(fresh, str(tmp_path / "epoch_1.pth"), strict=True)
    images = torch.randn(1, 3, 32, 32)
    assert_close(fresh.eval().extract_feat(images), trained.extract_feat(images))
    assert load_encoder(tmp_path / "epoch_1.pth").spec == load_encoder(tmp_path).spec
    with pytest.raises(UserError, match="layer_scale"):
        fresh.train()


def test_a_hub_that_never_answers_is_given_up_on(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("cmtmae_mm.weights.downloads.HUB_PATIENCE", 0.2)
        for name in ("some/model", "vit_tiny_patch16_224.augreg_in21k"):
            with pytest.raises(UserError, match="the hub cannot be reached"):
                load_encoder(name)
    assert not constants.HF_HUB_OFFLINE


def test_onnx_holds_registers_and_a_resized_table(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder = public.save_transformers(tmp_path / "model", "dinov2_with_registers")
    export_encoder(load_encoder(folder), "onnx", tmp_path / "onnx")
    images, session = (
        torch.randn(3, 3, 32, 32),
        onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx"),
    )
    tokens = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    assert_tokens(tokens, public.transformers_forward(folder, images)[0])


def test_a_preprocessors_rescale_factor_counts(tmp_path):
    file = public.save_transformers(tmp_path, "vit") / "preprocessor_config.json"
    inputs = {"rescale_factor": 1 / 127.5, "image_mean": [1] * 3, "image_std": [2] * 3}
    file.write_text(json.dumps(json.loads(file.read_text()) | inputs))
    pixels = torch.tensor([0, 51, 255], dtype=torch.uint8).view(3, 1, 1)
    assert_close(load_encoder(tmp_path).normalise(pixels), (pixels / 127.5 - 1) / 2)


def test_a_named_file_is_not_replaced_by_its_neighbour(tmp_path):
    torch.save({}, public.save_transformers(tmp_path, "vit") / "pytorch_model.bin")
    with pytest.raises(UserError, match="in place of"):
        load_encoder(tmp_path / "pytorch_model.bin")


@pytest.mark.parametrize("to", ["timm", "transformers"])
def test_an_export_of_the_first_release_is_not_public(mini_run, tmp_path, to):
    pytest.importorskip(to)
    export_encoder(load_encoder(mini_run), to, tmp_path / "export")
    config = json.loads((file := tmp_path / "export/config.json").read_text())
    del config["cmtmae_family"]
    file.write_text(json.dumps(config))
    assert load_encoder(tmp_path / "export").spec.variant == load_encoder(mini_run).spec.variant
