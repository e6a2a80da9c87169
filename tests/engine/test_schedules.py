"""Settings that change within a stage, by a schedule or by a hook, and their log."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.hooks import Hook

from cmtmae_mm import UserError
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.evaluation.health import gradient_shares
from cmtmae_mm.models.from_checkpoint import load_pretraining_model
from cmtmae_mm.models.schedules import Schedule
from tests.models import reference
from tests.support import (
    Watch,
    assert_same_bits,
    final_state,
    make_clip,
    make_model,
    run_config,
    stop_at,
    train,
)

SCHEDULES = {
    "model.alpha": [(0.25, 0), (0.75, 0.4)],
    "model.masker.ratio": [(0, 0.75), (1, 0.25)],
    "model.momentum_encoder.momentum": [(0, 0.5), (1, 0.9)],
}


@pytest.fixture
def stage2(clip, photos, trained, tmp_path):
    def config(name, options=None):
        start = {"model.stage1_from": str(trained / "stage1")}
        return run_config(clip, photos, tmp_path / name, 2, start | (options or {}))

    return config


@given(st.dictionaries(st.integers(0, 100), st.floats(0, 1), min_size=2), st.floats(0, 1))
def test_points_are_joined_by_straight_lines(values, part):
    points = [(share / 100, values[share]) for share in sorted(values)]
    schedule = Schedule("x", points)
    (early, low), (late, high) = points[-2:]
    assert schedule.at(early + part * (late - early)) == pytest.approx(
        low + part * (high - low), abs=1e-9
    )
    assert (schedule.at(0), schedule.at(1)) == (points[0][1], high)


@pytest.mark.parametrize(
    ("alpha", "cause"),
    [
        ([0, 0.3], "points such as"),
        ([], "points such as"),
        ("0.3", "points such as"),
        ([(0, 0), (400, 0.3)], "share of the stage in model.alpha is 400"),
        ([(0.5, 0), (0.5, 0.3)], "must rise"),
        ([(0, 0), (1, 3)], "model.alpha is 3"),
    ],
)
def test_a_bad_schedule_is_named(clip, alpha, cause):
    with pytest.raises(UserError, match=cause):
        make_model(clip, alpha=alpha)


def test_each_step_takes_its_values_and_the_log_has_them(stage2, tmp_path):
    def look(runner):
        model = runner.bare_model
        tokens = model.backbone.cls_token, model.momentum_encoder.encoder.cls_token
        return model.loss_weights["student"], model.masker.visible_count, *map(torch.clone, tokens)

    watch = Watch(look)
    train(stage2("run", SCHEDULES | {"train_cfg.log_interval": 1}), watch)
    weights, visible, students, averages = zip(*watch.seen, strict=True)
    alphas = [0, 0, 0, 0.1, 0.2, 0.3, 0.4, 0.4]
    assert weights[:8] == pytest.approx(alphas)
    assert visible[:8] == (4, 5, 6, 7, 8, 9, 10, 11)
    for step in range(8):
        momentum = 0.5 + 0.05 * step
        expected = momentum * averages[step] + (1 - momentum) * students[step + 1]
        torch.testing.assert_close(averages[step + 1], expected, atol=1e-8, rtol=1e-6)

    (file,) = tmp_path.glob("run/stage2/*/vis_data/scalars.json")
    rows = list(map(json.loads, file.read_text().splitlines()))
    assert [row["alpha"] for row in rows] == pytest.approx(alphas)
    for row in rows:
        assert row["gradient_share_student"] + row["gradient_share_teacher"] == pytest.approx(1)
        assert (row["gradient_share_student"] > 0) == (row["alpha"] > 0)


@pytest.mark.parametrize(
    "store",
    [
        {},
        {"train_cfg.store": dict(times_seen=2, steps=2)},
        {"train_dataloader.dataset.crops_per_image": 1},
    ],
    ids=["live", "rolling", "disk"],
)
def test_a_run_with_schedules_and_two_teachers_resumes_bit_for_bit(stage2, tmp_path, store):
    second = dict(type="CLIPTeacher", pretrained=str(make_clip(tmp_path / "second", seed=1)))
    terms = [dict(type="FeatureTerm", source="second", tokens="all")]
    options = SCHEDULES | store | {"model.teachers.second": second, "model.head.terms": terms}
    train(stage2("whole", options | {"train_cfg.log_interval": 1}))  # measuring changes nothing
    with pytest.raises(Interrupted):
        train(stage2("stopped", options), stop_at(5))
    other = {"model.teachers.second.pretrained": str(make_clip(tmp_path / "other", seed=2))}
    with pytest.raises(UserError, match="fingerprint of the teacher second"):
        train(stage2("stopped", options | other))
    train(stage2("stopped", options))
    assert_same_bits(final_state(tmp_path / "stopped"), final_state(tmp_path / "whole"))
    assert_same_bits(
        load_pretraining_model(tmp_path / "whole").state_dict(), final_state(tmp_path / "whole")
    )


class Change(Hook):
    def __init__(self, key, value):
        self.key, self.value = key, value

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        *path, name = self.key.split(".")
        if runner.iter >= 2:
            setattr(runner.model.get_submodule(".".join(path)), name, self.value)


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        *((key, 0.3, 0.9) for key in ("alpha", "mask_alpha", "target_alpha")),
        ("masker.ratio", 0.75, 0.5),
        ("momentum_encoder.momentum", 0.99, 0.5),
    ],
)
def test_a_hooks_value_acts_as_it_does_in_a_config(stage2, trained, tmp_path, key, before, after):
    train(stage2("hook"), Change(key, after))
    train(stage2("config", {f"model.{key}": [(1 / 8, before), (2 / 8, after)]}))
    assert_same_bits(final_state(tmp_path / "hook"), final_state(tmp_path / "config"))
    tokens = (final_state(run)["backbone.cls_token"] for run in (tmp_path / "hook", trained))
    assert not torch.equal(*tokens)


@pytest.mark.parametrize(
    ("key", "part"), [("target_alpha", "student term"), ("mask_alpha", "momentum's map")]
)
def test_a_hook_cannot_call_for_a_part_that_was_not_built(stage2, key, part):
    with pytest.raises(UserError, match=f"0.5 needs the {part}"):
        train(stage2("run", {"model.alpha": 0}), Change(key, 0.5))


def test_the_shares_are_those_of_the_gradients_at_the_encoders_output(clip):
    model = make_model(clip, stage=2).train()
    batch = {"inputs": torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)}
    shares = gradient_shares(model, batch)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())

    inputs = model.data_preprocessor(batch)["inputs"]
    with model.fixed_masks():
        masked = model.predict_masked(inputs)
    w = {name: value.double() for name, value in model.state_dict().items()}
    latent = model.backbone.encode_visible(inputs, masked.mask.visible)[0].double()
    decoded = reference.decode(w, latent, masked.mask.visible[0], masked.mask.hidden[0])
    norms = []
    for name, weight in (("teacher", 0.7), ("student", 0.3)):
        prediction = reference.linear(w, f"neck.{name}_pred", decoded)
        term = weight * reference.distance(prediction, masked.targets[name][0].double()).mean()
        norms.append(torch.autograd.grad(term, latent, retain_graph=True)[0].norm().item())
    assert shares.tolist() == pytest.approx([norm / sum(norms) for norm in norms], rel=1e-4)
