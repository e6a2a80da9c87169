"""`cmtmae pretrain --init` with public weights, and `AdaptHook`."""

import pytest
import torch
from torch.testing import assert_close

from cmtmae_mm import load_encoder
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.pretraining.hooks.adapt import fit_visible_head, transform_features
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.support import assert_same_bits, centre_crop, make_model, stop_at, train
from tests.weights import public_models as public


def test_the_adapted_encoder_keeps_its_architecture_and_moves_little(adapted, public_start):
    before, after = read_encoder(public_start), read_encoder(adapted)

    def largest_change(name):
        return (after.state[name] - before.state[name]).abs().max()

    assert after.spec == before.spec.on_grid((3, 3))
    assert 0 < largest_change("reg_token") < largest_change("layers.1.attn.qkv.weight") < 1e-3


def test_the_adapted_encoder_is_standardised(adapted, photos):
    encoder = load_encoder(adapted)
    pixels = torch.stack([centre_crop(path, (24, 24)) for path in photos.glob("*/*")])
    features = encoder(encoder.normalise(pixels))[:, 4:].mean(1).detach()
    deviations = features.std(0)
    assert features.mean(0).abs().max() < 1e-5
    assert_close(deviations, deviations.median().expand_as(deviations), rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_other_public_models_adapt(photos, tmp_path, cmtmae, kind):
    start, run = public.save_transformers(tmp_path / "start", kind), tmp_path / "run"
    out = cmtmae("pretrain", photos, "--work-dir", run, "--init", start, "--epochs", 2)
    first_visible_loss = float(out.partition("visible ")[2].partition(")")[0])
    assert first_visible_loss < 0.5  # a random head gives 2
    assert "Without labels" in out
    assert read_encoder(run).spec == read_encoder(start).spec


def test_adapting_resumes_bit_for_bit(adapted, tmp_path):
    options = {"work_dir": str(tmp_path), "default_hooks.monitor.report": None}
    with pytest.raises(Interrupted):
        train(load_config(adapted / "stage1.py", options), stop_at(2))
    train(load_config(adapted / "stage1.py", options))
    assert_same_bits(read_encoder(tmp_path).state, read_encoder(adapted / "stage1").state)


def test_the_fitted_head_is_the_least_squares_one_and_a_rescaling_keeps_the_loss(clip, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.pretraining.hooks.adapt.RIDGE", 1e-12)
    model = make_model(
        clip, head=dict(visible_weight=1), masker=dict(strategy="keep_top"), centre_teacher=False
    )
    batch = {"inputs": torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8)}
    fit_visible_head(model, iter([batch]))
    inputs = model.data_preprocessor(batch)["inputs"]
    masked = model.predict_masked(inputs)
    # At the minimum the gradient vanishes. With 4 visible patches all tokens weigh the same.
    (masked.predictions["visible"] - masked.targets["visible"]).square().mean().backward()
    assert model.neck.visible_pred.weight.grad.abs().max() < 1e-4

    before = model.loss(inputs)
    transform_features(model, scale=torch.rand(32) + 0.5, shift=torch.randn(32))
    assert_close(model.loss(inputs), before, atol=1e-4, rtol=0)
