"""Public ViTs as encoders, against their own libraries."""

import json
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from mmengine.runner import load_checkpoint
from mmpretrain.registry import MODELS
from safetensors.torch import load_file
from torch.testing import assert_close

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.weights.encoder_file import read_encoder, write_encoder
from cmtmae_mm.weights.exports import export_encoder
from cmtmae_mm.weights.strict import Uninitialised
from tests.support import ARCH, assert_same_bits, centre_crop
from tests.weights import public_models as public


class Library(NamedTuple):
    save: Callable  # a seeded model of some kind, to a folder
    tokens: Callable  # of that folder's model, for some images


def transformers_tokens(folder, images):
    tokens, _ = public.transformers_forward(folder, images)
    return tokens


def timm_tokens(folder, images):
    return public.timm_model(folder, images.shape[2:]).forward_features(images)


LIBRARIES = {
    "transformers": Library(public.save_transformers, transformers_tokens),
    "timm": Library(public.save_timm, timm_tokens),
    "open_clip": Library(public.save_open_clip, public.open_clip_forward),
}
KINDS = ["vit", "dinov2", "dinov2_with_registers", "clip", "siglip"]
SEEDED_MODELS = [
    *(("transformers", kind) for kind in (*KINDS, "vit_mae")),
    *(("timm", kind) for kind in (*KINDS, "embedded_registers")),
    *(("open_clip", kind) for kind in ("clip", "siglip")),
]


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    """Gives the folder of a seeded model. Tests share it, so none may change it."""

    @cache
    def folder_of(library, kind):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return LIBRARIES[library].save(tmp_path_factory.mktemp(kind), kind)

    return folder_of


def assert_tokens(tokens, expected):
    assert_close(tokens, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("library", "kind"), SEEDED_MODELS)
def test_tokens_equal_the_librarys_at_any_size_and_after_saving(seeded, tmp_path, library, kind):
    folder = seeded(library, kind)
    write_encoder(tmp_path / "ours.safetensors", read_encoder(folder))
    saved = load_encoder(tmp_path / "ours.safetensors")
    assert load_encoder(folder).spec.image_size == (32, 32)
    for size in ((32, 32), (16, 16), (24, 48)):
        images = torch.randn(2, 3, *size)
        expected = LIBRARIES[library].tokens(folder, images)
        assert_tokens(load_encoder(folder, size)(images), expected)
        assert_tokens(saved(images), expected)


@pytest.mark.parametrize(("library", "kind"), SEEDED_MODELS)
def test_exports_keep_the_model_type_and_read_back(seeded, tmp_path, library, kind):
    pytest.importorskip("transformers")
    encoder = load_encoder(seeded(library, kind), 16)
    images = torch.randn(2, 3, 16, 16)
    for to in ("timm", "transformers"):
        export_encoder(encoder, to, tmp_path / to)
        again = load_encoder(tmp_path / to)
        assert (again.spec.mean, again.spec.image_size) == (encoder.spec.mean, (16, 16))
        # timm's configs cannot give transformers' epsilon of 1e-12.
        atol = 1e-3 if to == "timm" and encoder.spec.variant.eps < 1e-6 else 1e-4
        for tokens in (again(images), LIBRARIES[to].tokens(tmp_path / to, images)):
            assert_close(tokens, encoder(images), atol=atol, rtol=0)
    model_type = json.loads((tmp_path / "transformers/config.json").read_text())["model_type"]
    assert model_type.removesuffix("_vision_model") == kind.replace("embedded", "dinov2_with")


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
    with Uninitialised():  # loading replaces every weight
        encoder = load_encoder(name).requires_grad_(False)
    assert encoder.spec.image_size == (224, 224)
    encoder.double()  # in fp32, SigLIP's own rounding is 2e-4, and differs between kernels
    crops = [centre_crop(photos / "cat/0.jpg", size)[None] for size in ((224, 224), other_size)]
    inputs = [encoder.normalise(crop).double() for crop in crops]
    our_tokens = [encoder(images) for images in inputs]
    del encoder  # so that the next model takes its memory

    tower = public.transformers_tower(name).double()
    for images, tokens in zip(inputs, our_tokens, strict=True):
        expected, _ = public.tower_forward(tower, images)
        assert_tokens(tokens, expected)


def test_our_own_export_is_still_an_encoder_trained_from_scratch(trained, tmp_path):
    pytest.importorskip("transformers")
    original = read_encoder(trained)
    for to in ("timm", "transformers"):
        export_encoder(load_encoder(trained), to, tmp_path / to)
        for source in (tmp_path / to, tmp_path / to / "model.safetensors"):
            spec, state = read_encoder(source)
            assert spec == original.spec
            assert_same_bits(state, original.state)


def test_weights_in_torchs_format_and_in_shards(tmp_path):
    folder = public.save_transformers(tmp_path, "clip")
    expected = read_encoder(folder).state
    state = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"{index % 2}.bin" for index, name in enumerate(state)}
    for shard in ("0.bin", "1.bin"):
        tensors = {name: tensor for name, tensor in state.items() if shards[name] == shard}
        torch.save(tensors, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same_bits(read_encoder(folder).state, expected)


@pytest.mark.parametrize(
    ("library", "kind", "named"),
    [
        ("transformers", "dinov3", "DINOv3ViTModel"),
        ("transformers", "swiglu", "SwiGLU"),
        ("timm", "eva", "Eva"),
        ("timm", "qk_norm", "attn.k_norm"),
    ],
)
def test_what_the_backbone_cannot_hold_is_refused_by_name(seeded, library, kind, named):
    with pytest.raises(UserError, match=f"cannot hold .*{named}"):
        load_encoder(seeded(library, kind))


@pytest.mark.parametrize("kind", ["dinov2_with_registers", "siglip"])
def test_embed_pools_only_the_patches_at_the_size_given(
    seeded, tmp_path, photos, kind, cmtmae, refused
):
    folder = seeded("transformers", kind)
    out = tmp_path / "out.npz"
    cmtmae("embed", folder, photos, "-o", out, "--image-size", "16x24")
    pixels = centre_crop(photos / "astronaut/0.jpg", (16, 24))[None] / 255
    mean = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)
    std = torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)
    expected = transformers_tokens(folder, (pixels - mean) / std)[0, -6:].mean(0)
    np.testing.assert_allclose(np.load(out)["features"][0], expected, atol=1e-4)
    if kind == "siglip":
        assert "no class token" in refused("embed", folder, photos, "-o", out, "--pool", "cls")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backbone", ["CMTMAEViT", "WindowedViT"])
def test_init_cfg_supplies_the_architecture(seeded, kind, backbone):
    folder = seeded("transformers", kind)
    config = dict(type=backbone, img_size=48, out_type="featmap")
    if backbone == "WindowedViT":
        config["window_size"] = 0
    vit = MODELS.build(config | dict(init_cfg=dict(type="Pretrained", checkpoint=str(folder))))
    vit.init_weights()
    images = torch.randn(1, 3, 48, 48)
    expected = transformers_tokens(folder, images)[:, -36:].mT.unflatten(2, (6, 6))
    assert_tokens(vit(images)[0], expected)


def test_a_config_that_contradicts_its_encoder_is_told_what_to_say(seeded):
    init_cfg = dict(type="Pretrained", checkpoint=str(seeded("transformers", "clip")))
    for options in (dict(patch_size=16), dict(arch=dict(activation="gelu"))):
        with pytest.raises(UserError, match=r"patch_size=8 and arch=.*quick_gelu"):
            CMTMAEViT(img_size=32, init_cfg=init_cfg, **options).init_weights()


def test_a_checkpoint_supplies_the_parts_when_an_inferencer_drops_init_cfg(seeded, tmp_path):
    def classifier(init_cfg):
        arch = ARCH | dict(feedforward_channels=128)
        backbone = dict(type="CMTMAEViT", arch=arch, img_size=32, patch_size=8, init_cfg=init_cfg)
        return MODELS.build(dict(type="ImageClassifier", backbone=backbone))

    folder = seeded("transformers", "dinov2")
    trained = classifier(dict(type="Pretrained", checkpoint=str(folder)))
    fresh = classifier(None)
    trained.init_weights()
    torch.save({"state_dict": trained.state_dict()}, tmp_path / "epoch_1.pth")
    load_checkpoint(fresh, str(tmp_path / "epoch_1.pth"), strict=True)
    images = torch.randn(1, 3, 32, 32)
    assert_close(fresh.eval().extract_feat(images), trained.extract_feat(images))
    assert load_encoder(tmp_path / "epoch_1.pth").spec == load_encoder(folder).spec
    with pytest.raises(UserError, match="layer_scale"):
        fresh.train()


def test_onnx_holds_registers_and_a_resized_table(seeded, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder = seeded("transformers", "dinov2_with_registers")
    export_encoder(load_encoder(folder), "onnx", tmp_path / "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    images = torch.randn(3, 3, 32, 32)
    tokens = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    assert_tokens(tokens, transformers_tokens(folder, images))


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
def test_an_export_of_the_first_release_is_not_public(trained, tmp_path, to):
    pytest.importorskip(to)
    export_encoder(load_encoder(trained), to, tmp_path / "export")
    file = tmp_path / "export/config.json"
    config = json.loads(file.read_text())
    del config["cmtmae_family"]
    file.write_text(json.dumps(config))
    assert load_encoder(tmp_path / "export").spec.variant == load_encoder(trained).spec.variant
