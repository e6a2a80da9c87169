"""`WhitenHook`, and Muon on the patch embedding that it whitens."""

import pytest
import torch
from torch.testing import assert_close

from cmtmae_mm.engine.sample_crops import sample_inputs
from cmtmae_mm.errors import UserError
from cmtmae_mm.pretraining.hooks.whiten import whitening
from tests.support import final_state, run_config, train

WHITEN = {"default_hooks.whiten": dict(type="WhitenHook", residual_scale=0.25)}
STILL = {"optim_wrapper.optimizer.lr": 0.0}
EMBEDDING = "backbone.patch_embed.projection.weight"


@pytest.fixture
def one_step(clip, photos, tmp_path):
    """Trains a step in the folder of that name, and returns the runner and its saved weights."""

    def run(name, options):
        options = {"train_cfg.max_epochs": 0.25, **options}
        runner = train(run_config(clip, photos, tmp_path / name, options=options))
        return runner, final_state(tmp_path / name / "stage1")

    return run


@pytest.mark.parametrize("contrast", [0.01, 1, 100])
def test_strong_directions_are_evened_out_whatever_the_contrast(contrast):
    rotation = torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64)).Q
    moments = contrast * (rotation * torch.tensor([9.0, 4, 2, 1])) @ rotation.T
    matrix = whitening(moments)
    assert_close(matrix @ moments @ matrix, torch.eye(4).double(), atol=0.03, rtol=0)


def test_only_random_weights_are_whitened(one_step, tmp_path):
    runner, plain = one_step("plain", STILL)
    images = sample_inputs(runner.bare_model, runner.train_dataloader).double()
    patches = images.unfold(2, 8, 8).unfold(3, 8, 8).permute(0, 2, 3, 1, 4, 5).reshape(-1, 192)
    expected = plain[EMBEDDING].flatten(1).double() @ whitening(patches.T @ patches / len(patches))

    _, whitened = one_step("whitened", STILL | WHITEN)
    assert_close(whitened[EMBEDDING].flatten(1), expected.float())
    for name in plain.keys() - {EMBEDDING}:
        writes_to_tokens = name.endswith(("attn.proj.weight", "ffn.layers.1.weight"))
        assert torch.equal(whitened[name], plain[name] * (0.25 if writes_to_tokens else 1)), name

    start = dict(type="Pretrained", checkpoint=str(tmp_path / "plain/stage1"))
    _, loaded = one_step("loaded", STILL | WHITEN | {"model.backbone.init_cfg": start})
    assert torch.equal(loaded[EMBEDDING], plain[EMBEDDING])


def test_muon_takes_the_patch_embedding_as_a_matrix_when_asked(one_step):
    asked = {"optim_wrapper.paramwise_cfg": dict(custom_keys={EMBEDDING: dict(muon=True)})}
    with pytest.raises(UserError, match="needs MuonAdamW"):
        one_step("adamw", asked)
    muon = asked | {"optim_wrapper.optimizer": dict(type="MuonAdamW", weight_decay=0.0, lr=0.01)}
    _, moved = one_step("moved", muon)
    _, still = one_step("still", asked | {"optim_wrapper.optimizer.type": "MuonAdamW"} | STILL)
    update = (moved[EMBEDDING] - still[EMBEDDING]).flatten(1)
    strongest = torch.linalg.svdvals(update)[:3] / (0.01 * 0.2 * 192**0.5)
    assert ((strongest > 0.6) & (strongest < 1.25)).all()
