import pytest
import torch
from torch.testing import assert_close

from cmtmae_mm.engine.sample_crops import sample_inputs
from cmtmae_mm.errors import UserError
from cmtmae_mm.pretraining.hooks.whiten import whitening
from tests.support import final_state, run_config, train

WHITEN = {"default_hooks.whiten": dict(type="WhitenHook", residual_scale=0.25)}
STILL = {"optim_wrapper.optimizer.lr": 0.0}
WEIGHT = "backbone.patch_embed.projection.weight"


@pytest.mark.parametrize("seed", range(3))
def test_strong_directions_are_evened_out_whatever_the_contrast(seed):
    torch.manual_seed(seed)
    turn = torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64)).Q
    moments = turn * torch.tensor([9.0, 4, 2, 1]) @ turn.T * 100.0 ** (seed - 1)
    matrix = whitening(moments)
    assert_close(matrix @ moments @ matrix, torch.eye(4).double(), atol=0.03, rtol=0)


def test_only_random_weights_are_whitened(clip, photos, tmp_path):
    def embedding(name, options):
        runner = train(run_config(clip, photos, tmp_path / name, options=STILL | options))
        return final_state(tmp_path / name / "stage1")[WEIGHT], runner

    plain, runner = embedding("plain", {})
    images = sample_inputs(runner.bare_model, runner.train_dataloader).double()
    rows = images.unfold(2, 8, 8).unfold(3, 8, 8).permute(0, 2, 3, 1, 4, 5).reshape(-1, 192)
    expected = plain.flatten(1).double() @ whitening(rows.T @ rows / len(rows))
    assert_close(embedding("white", WHITEN)[0].flatten(1), expected.float())
    before, after = (final_state(tmp_path / name / "stage1") for name in ("plain", "white"))
    for name in before.keys() - {WEIGHT}:
        writes_to_tokens = name.endswith(("attn.proj.weight", "ffn.layers.1.weight"))
        assert torch.equal(after[name], before[name] * (0.25 if writes_to_tokens else 1)), name
    start = dict(type="Pretrained", checkpoint=str(tmp_path / "plain/stage1"))
    assert torch.equal(embedding("loaded", WHITEN | {"model.backbone.init_cfg": start})[0], plain)


def test_muon_takes_the_patch_embedding_as_a_matrix_when_asked(clip, photos, tmp_path):
    keys = {"optim_wrapper.paramwise_cfg": dict(custom_keys={WEIGHT: dict(muon=True)})}
    with pytest.raises(UserError, match="needs MuonAdamW"):
        train(run_config(clip, photos, tmp_path / "adamw", options=keys))
    keys |= {"optim_wrapper.optimizer.type": "MuonAdamW", "train_cfg.max_epochs": 0.25}
    keys |= {"optim_wrapper.optimizer.weight_decay": 0.0}
    for name, lr in (("still", 0.0), ("moved", 0.01)):
        options = keys | {"optim_wrapper.optimizer.lr": lr}
        train(run_config(clip, photos, tmp_path / name, options=options))
    before, after = (final_state(tmp_path / n / "stage1")[WEIGHT] for n in ("still", "moved"))
    strongest = torch.linalg.svdvals((after - before).flatten(1))[:3] / (0.01 * 0.2 * 192**0.5)
    assert ((strongest > 0.6) & (strongest < 1.25)).all()
