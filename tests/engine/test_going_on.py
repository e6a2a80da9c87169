"""What a begun run keeps, and what a new run may change when it starts from another's weights."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS, MODELS
from torch.testing import assert_close

from cmtmae_mm import UserError
from cmtmae_mm.data.sources.listing import LISTING_FILE
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.models import CMTMAEDecoder, CMTMAEHead, Masker
from cmtmae_mm.weights import checkpoints, keys
from tests.support import (
    Watch,
    assert_same_bits,
    copy_state,
    final_state,
    run_config,
    stop_at,
    train,
)


def test_a_begun_run_keeps_its_defaults_through_both_stages(
    clip, photos, trained, tmp_path, monkeypatch
):
    def stop_and_finish(stage):
        for step in (2, 4):
            with pytest.raises(Interrupted):
                train(run_config(clip, photos, tmp_path, stage), stop_at(step))
            changed = ("features", "mse", *CMTMAEHead.__init__.__defaults__[2:])
            monkeypatch.setattr(CMTMAEHead.__init__, "__defaults__", changed)
            changed = (0.75, "max", *Masker.__init__.__defaults__[2:])
            monkeypatch.setattr(Masker.__init__, "__defaults__", changed)
        train(run_config(clip, photos, tmp_path, stage))

    stop_and_finish(1)
    stop_and_finish(2)
    assert_same_bits(final_state(tmp_path), final_state(trained))
    assert train(run_config(clip, photos, tmp_path / "new")).bare_model.masker.heads == "max"


def test_a_run_without_a_seed_keeps_the_one_that_it_drew_and_reads_it_once(
    clip, photos, tmp_path, monkeypatch
):
    config = run_config(clip, photos, tmp_path, options={"randomness.seed": None})
    first = build_runner(config)
    first.register_hook(stop_at(3))
    with pytest.raises(Interrupted):
        first.train()
    (tmp_path / "stage1" / LISTING_FILE).unlink()  # so that the checkpoint is asked about that too
    read = Mock(wraps=checkpoints.read_weights_file)
    monkeypatch.setattr(checkpoints, "read_weights_file", read)
    assert build_runner(config).seed == first.seed
    assert read.call_count == 1


@HOOKS.register_module()
class LateAlphaHook(Hook):
    def __init__(self, alpha=0.9):
        self.alpha = alpha


def test_changed_hooks_are_refused_unless_they_only_watch(clip, photos, tmp_path):
    def config(*hooks):
        return run_config(clip, photos, tmp_path, options={"custom_hooks": list(hooks)})

    hook = dict(type="LateAlphaHook")
    with pytest.raises(Interrupted):
        train(config(hook), stop_at(3))
    for hooks, cause in [
        ([], "custom_hooks.0.type was LateAlphaHook"),
        ([hook | dict(alpha=0.5)], "custom_hooks.0.alpha was 0.9 and is now 0.5"),
        ([hook, dict(type="EMAHook")], "is now EMAHook"),
    ]:
        with pytest.raises(UserError, match=cause):
            train(config(*hooks))
    assert train(config(dict(type="EmptyCacheHook"), hook | dict(alpha=0.9))).iter == 8


def first_state(config):
    watch = Watch(lambda runner: copy_state(runner.bare_model))
    runner = train(config, watch)
    assert runner.iter == runner.max_iters == len(watch.seen) - 1
    return watch.seen[0]


def test_a_finished_run_goes_on_for_more_epochs(clip, photos, trained, tmp_path):
    options = {"load_from": str(trained), "train_cfg.max_epochs": 1}
    assert_same_bits(
        first_state(run_config(clip, photos, tmp_path, 2, options)), final_state(trained)
    )


@pytest.mark.parametrize(("key", "stage"), [("load_from", "stage2"), ("stage1_from", "stage1")])
def test_a_run_goes_on_at_another_resolution(clip, photos, trained, tmp_path, key, stage):
    options = {
        key: str(trained / stage),
        "model.backbone.img_size": 48,
        "train_cfg.max_epochs": 0.5,
    }
    first = first_state(run_config(clip, photos, tmp_path, 2, options))
    saved = final_state(trained / stage)
    table = saved["backbone.pos_embed"][:, 1:].mT.unflatten(2, (4, 4))
    resized = F.interpolate(table, 6, mode="bicubic").flatten(2).mT
    for encoder in ("backbone", "momentum_encoder.encoder"):
        assert_close(first[f"{encoder}.pos_embed"][:, 1:], resized)
    for part in ("backbone.layers.", "neck.decoder_blocks.", "neck.teacher_pred."):
        assert_same_bits(keys.under(part, first), keys.under(part, saved))


@pytest.mark.parametrize(
    "neck", [dict(type="PromptingDecoder"), dict(decoder_depth=1), dict(decoder_num_heads=4)]
)
def test_stage_2_starts_a_decoder_of_another_kind_anew(
    clip, photos, trained, tmp_path, warnings, neck
):
    options = {"stage1_from": str(trained / "stage1"), "train_cfg.max_epochs": 0.5}
    first = first_state(run_config(clip, photos, tmp_path, 2, options | {"model.neck": neck}))
    saved = final_state(trained / "stage1")
    assert_same_bits(keys.under("backbone.", first), keys.under("backbone.", saved))
    assert saved["neck.decoder_embed.bias"].any() and not first["neck.decoder_embed.bias"].any()
    assert f"another neck.{next(iter(neck))}" in warnings()


@MODELS.register_module()
class ShallowDecoder(CMTMAEDecoder):
    def __init__(self, grid, embed_dim, decoder_depth=1):
        super().__init__(grid, embed_dim, 16, decoder_depth, 2)


def test_stage_2_keeps_stage_1s_precision_but_not_the_defaults_of_another_class(
    clip, photos, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr("cmtmae_mm.engine.optim.wrapper.auto_precision", lambda: "bf16")
    config = run_config(clip, photos, tmp_path, 2, {"stage1_from": str(trained / "stage1")})
    config.model.neck = dict(type="ShallowDecoder")
    runner = train(config)
    assert (len(runner.model.neck.decoder_blocks), runner.optim_wrapper.precision) == (1, "fp32")


def test_a_checkpoint_that_is_not_trained_on_keeps_its_centre(clip, photos, trained, tmp_path):
    runner = build_runner(run_config(clip, photos, tmp_path, 2, {"load_from": str(trained)}))
    runner.load_or_resume()
    runner.model.loss(torch.randn(2, 3, 32, 32))
    assert_same_bits(runner.model.state_dict(), final_state(trained))
