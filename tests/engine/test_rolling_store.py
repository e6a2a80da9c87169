import copy
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.hooks import Hook
from torch.testing import assert_close

from cmtmae_mm.data.sampler import StepSampler
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.rolling_store import Cycles
from cmtmae_mm.errors import Interrupted, UserError
from tests.support import (
    assert_same_bits,
    final_state,
    run_config,
    stock_pipeline,
    stop_at,
    train,
)

# 12 steps: two cycles of two steps of new crops, each seen three times.
FAST = {
    "train_cfg.store": dict(times_seen=3, steps=2),
    "train_cfg.max_epochs": 3,
    "optim_wrapper.optimizer.type": "MuonAdamW",
}


class Batches(Hook):
    """Keeps each step's batch and momentum encoder, and counts the crops that the teacher sees."""

    def __init__(self):
        self.seen = []
        self.encoders = []
        self.taught = 0

    def before_train(self, runner):
        runner.bare_model.target_generator.register_forward_pre_hook(self.count)

    def count(self, teacher, given):
        self.taught += len(given[0])

    def before_train_iter(self, runner, batch_idx, data_batch):
        self.seen.append(data_batch)
        self.encoders.append(copy.deepcopy(runner.bare_model.momentum_encoder))


def batches_of(config):
    batches = Batches()
    train(config, batches)
    return batches.seen


@pytest.fixture(scope="module")
def config(clip, photos, trained):
    def make(folder, **more):
        options = FAST | {"model.stage1_from": str(trained / "stage1")} | more
        return run_config(clip, photos, folder, 2, options)

    return make


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    batches = Batches()
    return train(config(tmp_path_factory.mktemp("rolling")), batches), batches


@given(
    steps=st.integers(1, 60),
    length=st.integers(1, 7),
    times=st.integers(1, 5),
    size=st.integers(1, 6),
)
def test_each_crop_is_loaded_once_and_then_seen_once_a_round(steps, length, times, size):
    cycles = Cycles(steps, round_steps=length, times_seen=times, step_size=size, seed=0)
    seen, loaded = Counter(), []
    for step in range(steps):
        place = cycles.place(step)
        if place.round == 0:
            loaded.append(place.cycle * length + place.position)
        for slot, origin in enumerate(cycles.origins(step)):
            assert place.cycle * length + origin in loaded
            assert seen[place.cycle, origin, slot] == place.round
            seen[place.cycle, origin, slot] += 1
    assert loaded == list(range(math.ceil(steps / times))) == list(range(cycles.loading_steps))


@given(batch=st.integers(1, 4), accumulation=st.integers(1, 4), ranks=st.integers(1, 4))
def test_the_ranks_slots_are_those_that_their_samplers_draw(batch, accumulation, ranks):
    size = batch * accumulation * ranks
    (whole,) = StepSampler(size, size, 1, 0)
    for rank in range(ranks):
        sampler = StepSampler(size, batch, 1, 0, accumulation, rank, ranks)
        drawn = [draw for part in sampler for draw in part]
        assert drawn == [whole[slot] for slot in sampler.slots]


def test_a_later_round_mixes_the_batches_anew():
    cycles = Cycles(steps=100, round_steps=10, times_seen=4, step_size=64, seed=0)
    assert len(np.unique(cycles.origins(10))) == 10


def test_stored_outputs_are_those_of_the_crops_that_they_come_with(unbroken):
    runner, batches = unbroken
    assert batches.taught == 12 * 4 / 3
    model = runner.bare_model
    for step, batch in enumerate(batches.seen):
        inputs = model.data_preprocessor({"inputs": batch["inputs"]})["inputs"]
        at_cycle_start = batches.encoders[step // 6 * 6]
        live = {
            "teacher": model.ask("teacher", model.crops(inputs)),
            "momentum": at_cycle_start(inputs),
        }
        for name, output in live.items():
            attention, features = batch[f"{name}_outputs"]
            assert_close(model.masker.to_map(attention), model.masker.to_map(output.attention))
            assert_close(features, output.all_features().half(), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("stop", [1, 6, 9])
def test_it_resumes_exactly_from_any_place_in_a_cycle(config, unbroken, tmp_path, stop):
    with pytest.raises(Interrupted):
        train(config(tmp_path), stop_at(stop))
    with pytest.raises(UserError, match="times_seen was 3 and is now 2"):
        train(config(tmp_path, **{"train_cfg.store.times_seen": 2}))
    train(config(tmp_path))
    assert_same_bits(final_state(tmp_path), unbroken[0].bare_model.state_dict())


def test_every_other_round_is_mirrored_with_its_outputs(config, tmp_path):
    options = {"train_cfg.store.mirror": True, "train_cfg.store.steps": 1}
    first, second, third = batches_of(config(tmp_path, **options))[:3]
    assert torch.equal(second["inputs"], first["inputs"].flip(3))
    assert torch.equal(third["inputs"], first["inputs"])
    for name in ("teacher_outputs", "momentum_outputs"):
        (maps, tokens), (mirrored_maps, mirrored) = first[name], second[name]
        assert torch.equal(mirrored_maps.view(-1, 4, 4), maps.view(-1, 4, 4).flip(2))
        assert torch.equal(mirrored[:, [0, 1, 6]], tokens[:, [0, 4, 7]])
    with pytest.raises(UserError, match="mirror was True"):
        train(config(tmp_path, **options | {"train_cfg.store.mirror": False}))
    with pytest.raises(UserError, match="flip is off"):
        train(config(tmp_path / "new", **options, **{"train_dataloader.dataset.flip": False}))


def test_each_step_is_shifted_anew_and_resumes_exactly(config, tmp_path):
    options = {"train_cfg.store.shift": 0.4, "train_cfg.store.steps": 1}
    still = batches_of(config(tmp_path / "still", **{"train_cfg.store.steps": 1}))
    moved = batches_of(config(tmp_path / "whole", **options))
    offsets = set()
    for before, after in zip(still, moved, strict=True):
        padded = torch.nn.functional.pad(before["inputs"].float(), (3, 3, 3, 3), mode="reflect")
        cuts = {(y, x): padded[..., y : y + 32, x : x + 32] for y in range(7) for x in range(7)}
        (offset,) = (at for at, cut in cuts.items() if torch.equal(cut, after["inputs"].float()))
        offsets.add(offset)
    assert len(offsets) > len(moved) / 2

    with pytest.raises(Interrupted):
        train(config(tmp_path / "cut", **options), stop_at(4))
    with pytest.raises(UserError, match=r"shift was 0\.4"):
        train(config(tmp_path / "cut", **options | {"train_cfg.store.shift": 0}))
    train(config(tmp_path / "cut", **options))
    assert_same_bits(final_state(tmp_path / "cut"), final_state(tmp_path / "whole"))
    with pytest.raises(UserError, match="shift is 8"):
        train(config(tmp_path / "far", **{"train_cfg.store.shift": 8}))


def test_a_resumed_run_shows_the_progress_of_its_refill(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.runtime.console.FIRST_PAUSE", 0)
    with pytest.raises(Interrupted):
        train(config(tmp_path), stop_at(4))
    assert "Refilling" not in capsys.readouterr().err
    train(config(tmp_path))
    assert "Refilling the store, step 0/2" in capsys.readouterr().err


def test_the_budget_shortens_the_cycle_and_holds(config, unbroken, tmp_path):
    def gib(runner):
        kept = runner.train_loop.store._tensors.values()
        return sum(tensor.nbytes for tensors in kept for tensor in tensors) / 2**30

    whole = gib(unbroken[0])
    runner = train(config(tmp_path, **{"train_cfg.store.gib": 0.9 * whole}))
    assert gib(runner) == whole / 2 == runner.train_loop.store.gib_per_rank
    with pytest.raises(UserError, match="one step's crops need"):
        train(config(tmp_path / "less", **{"train_cfg.store.gib": 0.4 * whole}))


def test_a_stock_pipelines_crops_are_stored_as_rgb(config, red, tmp_path):
    dataset = dict(_delete_=True, type="CustomDataset", data_root=str(red))
    dataset["pipeline"] = stock_pipeline()
    for batch in batches_of(config(tmp_path, **{"train_dataloader.dataset": dataset})):
        assert batch["inputs"].float().mean((0, 2, 3)).tolist() == [255, 0, 0]


def test_a_run_of_the_released_fast_config_keeps_its_recipe(clip, photos, tmp_path):
    def fast(folder, released):
        config = load_config("cmtmae_vit-mini_fast_stage1.py")
        before = run_config(clip, photos, folder, 1, {"model.masker.masks_per_image": 4})
        before.model.head = config.model.head
        for key in before if released else ("work_dir", "model", "default_hooks", "data_root"):
            config[key] = copy.deepcopy(before[key])
        config.train_dataloader, config.train_cfg.log_interval = before.train_dataloader, 3
        config.model.masker.masks_per_image = 4 if released else 1
        return config

    whole = train(fast(tmp_path / "whole", released=True))
    with pytest.raises(Interrupted):
        train(fast(tmp_path, released=True), stop_at(3))
    resumed = train(fast(tmp_path, released=False))
    assert torch.equal(resumed.bare_model.backbone.cls_token, whole.bare_model.backbone.cls_token)
