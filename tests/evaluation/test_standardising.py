"""An encoder like MAE's, in which a few channels that tell nothing hold most of the variance."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

import cmtmae_mm
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.evaluation.channels import equalising, fold_into
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.pretraining.verdict import judge
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights

WIDTH = 256


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """Green tells the two classes apart. Red and blue are noise."""
    root = tmp_path_factory.mktemp("tinted")
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for index in range(60):
            folder = root / split / "ab"[index % 2]
            folder.mkdir(parents=True, exist_ok=True)
            colour = int(random.integers(256)), 100 + 50 * (index % 2), int(random.integers(256))
            Image.new("RGB", (64, 64), colour).save(folder / f"{index}.png")
    return root


def save_encoder(path, loudness):
    """Two channels follow red and blue, and the rest green. A large bias steadies the norm."""
    torch.manual_seed(0)
    vit = CMTMAEViT(
        dict(embed_dims=WIDTH, num_layers=1, num_heads=1, feedforward_channels=4), 64, 8
    )
    state = {name: torch.zeros_like(value) for name, value in vit.state_dict().items()}
    weight = state["patch_embed.projection.weight"]
    weight[0, 0, 0, 0] = 1
    weight[1, 2, 0, 0] = 1
    weight[2:-2, 1, 0, 0] = torch.randn(WIDTH - 4)
    state["patch_embed.projection.bias"][-2:] = torch.tensor([100.0, -100])
    state["ln1.weight"][:2] = loudness
    state["ln1.weight"][2:-2] = 1
    write_encoder(path, EncoderWeights(vit.spec((0.5,) * 3, (0.25,) * 3), state))
    return path


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("lopsided") / ENCODER_FILE, 1000)


def test_probe_reports_both_forms(lopsided, tinted, cmtmae):
    command = "probe", lopsided, "--train", tinted / "train", "--val", tinted / "val"
    scores = json.loads(cmtmae(*command, "--json"))
    assert scores["knn"] < 75
    assert scores["knn_standardised"] == 100
    assert "Standardised  100.0%" in cmtmae(*command)


def test_evening_out_the_channels_is_no_gain_in_the_verdict(lopsided, tinted, mini_run, tmp_path):
    save_encoder(tmp_path / "stage2" / ENCODER_FILE, 1)
    config = load_config(mini_run / "stage1.py")
    verdict = judge(tmp_path, config, str(lopsided), str(tinted / "val"))
    assert (verdict.start, verdict.result) == (100, 100)
    assert verdict.lines[2].endswith("px, standardised")
    assert verdict.lines[4].endswith("px, as saved")
    assert verdict.lines[-1] == "The result is no better and no worse than the start."


def test_embed_standardises_by_the_collection_that_it_is_given(lopsided, tinted, tmp_path, cmtmae):
    def embedded(images, *options):
        out = cmtmae("embed", lopsided, images, "-o", tmp_path / "f.npz", *options)
        return np.load(tmp_path / "f.npz")["features"][:, :-2], out

    plain, out = embedded(tinted / "train")
    assert "2 of the 256 channels hold 100% of these features' variance" in out
    even, out = embedded(tinted / "train", "--standardise", *(tinted / "train").iterdir())
    assert "Warning" not in out
    wide = plain.std(0) > np.median(plain.std(0)) / 5  # no channel grows more than tenfold
    spread = np.median(even.std(0))
    np.testing.assert_allclose(even[:, wide] / spread, stats.zscore(plain)[:, wide], atol=0.01)
    one = sorted((tinted / "train/a").iterdir())[0]
    alone = cmtmae_mm.embed(lopsided, one, standardise=tinted / "train")
    np.testing.assert_allclose(alone[0, :-2], even[0], atol=1e-4)
    with pytest.raises(cmtmae_mm.UserError, match="needs 16 images or more"):
        cmtmae_mm.embed(lopsided, one, standardise=one)
    for wrong in (True, [np.zeros((8, 8, 3))] * 20):
        with pytest.raises(cmtmae_mm.UserError, match="folders or files"):
            cmtmae_mm.embed(lopsided, one, standardise=wrong)


@given(st.integers(0, 2**31), st.integers(16, 40))
def test_a_folded_norm_gives_centred_channels_of_one_width(seed, count):
    torch.manual_seed(seed)
    inputs = torch.randn(count, 9)
    norm = torch.nn.LayerNorm(9).requires_grad_(False)
    norm.weight.uniform_(0.5, 2)
    norm.bias.normal_()
    before = norm(inputs).numpy()
    fold_into(norm, *equalising(norm(inputs)))
    expected = stats.zscore(before) * np.median(before.std(0))
    np.testing.assert_allclose(norm(inputs), expected, atol=1e-4)
