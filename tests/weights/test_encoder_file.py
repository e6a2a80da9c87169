"""Reading an encoder from our own files, and refusing files that do not fit or are unsafe."""

import json
import os

import pytest
import timm
import torch
from mmengine.logging import HistoryBuffer
from mmpretrain.models import MAEViT
from safetensors.torch import save_file
from torch.testing import assert_close

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.models.from_checkpoint import load_pretraining_model
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.spec import EncoderSpec
from tests.support import ARCH, assert_same_bits, final_state, perturb

WIDE = dict(embed_dims=128, num_layers=2, num_heads=2, feedforward_channels=512)


def test_every_form_of_a_run_gives_the_same_encoder(trained):
    stage = trained / "stage2"
    expected = EncoderSpec(
        width=32,
        depth=2,
        heads=2,
        mlp_width=64,
        patch_size=8,
        grid=(4, 4),
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    for source in (stage / "encoder.safetensors", stage / "step_8.pth", stage, trained):
        spec, state = read_encoder(source)
        assert spec == expected
        assert_same_bits(state, keys.under("backbone.", final_state(stage)))
    assert not load_encoder(stage).training


def test_format_version_1_as_documented(tmp_path):
    vit = perturb(CMTMAEViT(ARCH, (16, 24), 8))
    spec = dict(
        width=32,
        depth=2,
        heads=2,
        mlp_width=64,
        patch_size=8,
        grid=[2, 3],
        mean=[0.5] * 3,
        std=[0.25] * 3,
    )
    for version in (1, 5):
        header = json.dumps({"format_version": version, "encoder": spec})
        save_file(vit.state_dict(), tmp_path / f"{version}.safetensors", {"cmtmae": header})
    encoder = load_encoder(tmp_path / "1.safetensors")
    images = torch.randn(1, 3, 16, 24)
    assert_close(encoder(images), vit(images)[0])
    white = torch.full((3, 1, 1), 255, dtype=torch.uint8)
    assert_close(encoder.normalise(white), torch.full((3, 1, 1), 2.0))
    with pytest.raises(UserError, match="format version 5"):
        load_encoder(tmp_path / "5.safetensors")


def test_stock_mae_checkpoints_load_with_their_log_history(tmp_path):
    stock = perturb(MAEViT(WIDE, 32, 8))
    stock.init_weights()
    state = stock.state_dict(prefix="backbone.") | {"neck.mask_token": torch.zeros(1)}
    torch.save(
        {"state_dict": state, "message_hub": {"loss": HistoryBuffer([0.5], [1])}},
        tmp_path / "mae.pth",
    )
    images = torch.randn(1, 3, 32, 32)
    assert_close(load_encoder(tmp_path / "mae.pth")(images), stock(images, mask=None)[0])


def test_timm_weights_load_with_their_normalisation(tmp_path):
    model = perturb(timm.create_model("vit_tiny_patch16_224", depth=2)).eval()
    torch.save({"model": model.state_dict()}, tmp_path / "meta.pth")
    timm.models._hub.save_for_hf(model, tmp_path / "hub", safe_serialization=True)
    images = torch.randn(1, 3, 224, 224)
    expected = model.forward_features(images)
    for source in ("meta.pth", "hub"):
        assert_close(load_encoder(tmp_path / source)(images), expected, atol=1e-4, rtol=0)
    assert load_encoder(tmp_path / "hub").spec.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda state: {"conv1.weight": torch.zeros(1)}, "holds no ViT encoder"),
        (lambda state: keys.not_under("layers.1.ln2.bias", state), r"lacks layers\.1\.ln2\.bias"),
        (
            lambda state: state | {"layers.0.ls1.gamma": torch.ones(1)},
            r"no place for layers\.0\.ls1",
        ),
        (lambda state: state | {"cls_token": torch.ones(3)}, "another shape for cls_token"),
    ],
)
def test_a_file_that_does_not_fit_is_an_error(tmp_path, spoil, cause):
    torch.save(spoil(CMTMAEViT(WIDE, 32, 8).state_dict()), tmp_path / "a.pth")
    init_cfg = dict(type="Pretrained", checkpoint=tmp_path / "a.pth")
    with pytest.raises(UserError, match=cause):
        CMTMAEViT(WIDE, 32, 8, init_cfg=init_cfg).init_weights()


def test_another_head_count_is_an_error(trained):
    with pytest.raises(UserError, match="2 attention heads and the config has 4"):
        CMTMAEViT(ARCH | dict(num_heads=4), 32, 8).load_pretrained(read_encoder(trained), trained)


def test_nothing_in_a_file_is_executed(trained, tmp_path):
    marker = tmp_path / "made"

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    torch.save({"state_dict": MakesFolder()}, tmp_path / "pickle.pth")
    with pytest.raises(UserError, match="unsafe"):
        load_encoder(tmp_path / "pickle.pth")
    checkpoint = torch.load(trained / "stage2" / "step_8.pth")
    checkpoint["meta"]["cmtmae"]["model"]["head"] = {"type": "os.mkdir", "path": str(marker)}
    torch.save(checkpoint, tmp_path / "config.pth")
    with pytest.raises(UserError, match=r"os\.mkdir"):
        load_pretraining_model(tmp_path / "config.pth")
    assert not marker.exists()
