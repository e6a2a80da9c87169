import math
import shutil
from dataclasses import replace

import pytest
import torch

from cmtmae_mm import UserError
from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.models.tokens import resize
from cmtmae_mm.weights.encoder_file import read_encoder, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from tests.support import (
    Watch,
    assert_same_bits,
    copy_state,
    final_state,
    make_clip,
    run_config,
    train,
)

QUICKLY_LEARNT = {"model.centre_teacher": False}  # in a few steps, a decoder learns only the mean


@pytest.mark.parametrize("epochs", [2, 5])
def test_the_rate_counts_accumulation_and_follows_the_epoch_count(
    clip, photos, tmp_path, epochs, capsys
):
    options = {
        "train_cfg.max_epochs": epochs,
        "optim_wrapper.accumulative_counts": 2,
        "auto_scale_lr.enable": True,
        "param_scheduler.warmup": 0.5,
    }
    watch = Watch(lambda runner: runner.optim_wrapper.optimizer.param_groups[0]["lr"])
    runner = train(run_config(clip, photos, tmp_path, options=options), watch)
    peak = 1e-3 * 4 * 2 / 64
    rise = [peak * (step + 1) / epochs for step in range(epochs)]
    fall = [peak * (1 + math.cos(math.pi * step / epochs)) / 2 for step in range(epochs)]
    assert watch.seen[:-1] == pytest.approx(rise + fall)
    assert (
        "Batch 4 x 1 processes x 2 accumulated = 8; peak learning rate 0.000125"
        in capsys.readouterr().out
    )
    optimizer = runner.optim_wrapper.optimizer
    assert optimizer.defaults["fused"]
    assert sorted(group["weight_decay"] for group in optimizer.param_groups) == [0, 0.05]


def test_stage_2_starts_from_stage_1_at_step_0_with_a_fresh_copy(clip, photos, trained, tmp_path):
    options = {"stage1_from": str(trained / "stage1" / "step_8.pth"), "resume": True}
    watch = Watch(lambda runner: (runner.iter, copy_state(runner.model)))
    train(run_config(clip, photos, tmp_path, 2, options), watch)
    step, first = watch.seen[0]
    stage1 = final_state(trained / "stage1")
    assert step == 0
    assert_same_bits({name: first[name] for name in stage1}, stage1)
    for name in (name for name in stage1 if name.startswith("backbone.")):
        assert torch.equal(
            first[name.replace("backbone", "momentum_encoder.encoder")], stage1[name]
        )


def test_stage_2_refuses_to_start_without_stage_1(clip, photos, trained, tmp_path):
    with pytest.raises(UserError, match="Run stage 1 first"):
        train(run_config(clip, photos, tmp_path, 2))
    (tmp_path / "stage1").mkdir()
    with pytest.raises(UserError, match="no whole checkpoint"):
        train(run_config(clip, photos, tmp_path, 2))
    with pytest.raises(UserError, match="checkpoint of stage 2"):
        train(run_config(clip, photos, tmp_path, 2, {"stage1_from": str(trained / "stage2")}))
    with pytest.raises(UserError, match=r"model\.stage was 1"):
        resumed = {"load_from": str(trained / "stage1"), "resume": True}
        train(run_config(clip, photos, tmp_path, 2, resumed))


def test_whole_step_compilation_is_refused(clip, photos, tmp_path):
    with pytest.raises(UserError, match="compile_blocks"):
        build_runner(run_config(clip, photos, tmp_path, options={"compile": True}))


def test_bf16_trains_without_cuda_and_stays_near_fp32(clip, photos, trained, tmp_path):
    runner = train(run_config(clip, photos, tmp_path, options={"optim_wrapper.precision": "bf16"}))
    exact = torch.load(trained / "stage1" / "step_8.pth")["meta"]["cmtmae"]["history"]
    assert runner.model.target_generator.tower.pos_embed.dtype == torch.bfloat16
    assert runner.train_loop.history[-1]["loss"] == pytest.approx(exact[-1]["loss"], rel=0.03)


def test_loader_workers_change_nothing(clip, photos, trained, tmp_path):
    train(run_config(clip, photos, tmp_path, options={"train_dataloader.num_workers": 2}))
    assert_same_bits(final_state(tmp_path), final_state(trained / "stage1"))


def test_monitoring_changes_nothing_and_reaches_tensorboard(clip, photos, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    unwatched = train(run_config(clip, photos, tmp_path / "unwatched", options=QUICKLY_LEARNT))
    options = QUICKLY_LEARNT | {
        "default_hooks.monitor": dict(type="MonitorHook", val_root=str(photos), times=2),
        "visualizer.vis_backends": [dict(type="TensorboardVisBackend")],
    }
    history = train(run_config(clip, photos, tmp_path, options=options)).train_loop.history
    assert_same_bits(final_state(tmp_path), unwatched.bare_model.state_dict())
    held_out = {row["step"]: row["val_loss"] for row in history if "val_loss" in row}
    assert list(held_out) == [0, 4, 8]
    assert held_out[8] < held_out[4] < held_out[0]
    board = events.EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    assert {e.step: e.value for e in board.Scalars("val_loss")} == pytest.approx(held_out)
    assert {"loss_teacher", "val_knn", "effective_rank", "attention_agreement"} <= {
        *board.Tags()["scalars"]
    }
    assert board.Tags()["images"] == ["panels"]


def test_collapse_is_warned_of(clip, photos, tmp_path, capsys):
    options = {
        "default_hooks.monitor": dict(type="MonitorHook", times=1),
        "optim_wrapper.optimizer.lr": 0,
    }
    train(
        run_config(clip, photos, tmp_path, options=options),
        Watch(lambda r: r.model.backbone.ln1.weight.data.zero_()),
    )
    assert "features have collapsed" in capsys.readouterr().out
    assert "features have collapsed" in (tmp_path / "stage1" / "report.html").read_text()


def test_stored_teacher_outputs_train_like_live_ones(clip, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.data.teacher_store.CHUNK", 5)
    options = {
        "train_dataloader.dataset.crops_per_image": 2,
        "train_cfg.max_epochs": 3,
        "model.head.visible_weight": 1,
    }
    live = run_config(clip, photos, tmp_path / "live", options=options)
    live.default_hooks.pop("teacher_store")
    expected = [row["loss"] for row in train(live).train_loop.history]
    forget = Watch(lambda runner: runner.model.target_generator.tower.pos_embed.fill_(torch.nan))
    stored = train(run_config(clip, photos, tmp_path / "stored", options=options), forget)
    assert [row["loss"] for row in stored.train_loop.history] == pytest.approx(expected, rel=1e-4)


def test_fewer_images_than_a_batch_still_train(clip, photos, tmp_path):
    (tmp_path / "one").mkdir()
    shutil.copy(photos / "cat" / "0.jpg", tmp_path / "one")
    runner = train(
        run_config(
            clip, tmp_path / "one", tmp_path, options=QUICKLY_LEARNT | {"train_cfg.max_epochs": 9}
        )
    )
    assert runner.iter == 9
    assert runner.train_loop.history[-1]["loss"] < runner.train_loop.history[0]["loss"]


def test_damaged_images_are_named_once_and_skipped_in_mid_run_too(clip, photos, tmp_path, capsys):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "empty.jpg").touch()
    vanish = Watch(lambda runner: runner.iter == 4 and (folder / "cat" / "3.jpg").unlink())
    runner = train(run_config(clip, folder, tmp_path, options={"train_cfg.max_epochs": 4}), vanish)
    out = capsys.readouterr().out
    assert runner.iter == 16
    assert (out.count("empty.jpg is empty"), out.count("3.jpg cannot be read")) == (1, 1)


@pytest.mark.parametrize(
    ("spoiled", "workers", "cause"),
    [("cat/*", 0, "more than 10%"), ("*/*", 1, "^No readable image")],
)
def test_too_many_damaged_images_stop_the_run(clip, photos, tmp_path, spoiled, workers, cause):
    folder = shutil.copytree(photos, tmp_path / "photos")
    for path in folder.glob(spoiled):
        path.write_text("not a picture")
    with pytest.raises(UserError, match=cause):
        train(run_config(clip, folder, tmp_path, options={"train_dataloader.num_workers": workers}))


@pytest.mark.parametrize("fused", [True, False])
def test_a_non_finite_loss_reaches_neither_weights_nor_average_nor_checkpoint(
    clip, photos, trained, tmp_path, fused
):
    def poison(runner):
        runner.model.target_generator.normalise.std.fill_(0 if runner.iter == 3 else 0.3)
        return copy_state(runner.model.backbone)

    options = {
        "stage1_from": str(trained / "stage1"),
        "default_hooks.checkpoint.steps": 3,
        "optim_wrapper.optimizer.fused": fused,
    }
    runner = build_runner(run_config(clip, photos, tmp_path, 2, options))
    watch = Watch(poison)
    runner.register_hook(watch)
    with pytest.raises(UserError, match="not finite"):
        runner.train()
    assert_same_bits(runner.model.backbone.state_dict(), watch.seen[3])
    assert all(value.isfinite().all() for value in runner.model.state_dict().values())
    assert [path.name for path in tmp_path.rglob("*.pth")] == ["step_3.pth"]


def test_with_the_teacher_stored_crops_come_at_the_students_size(photos, tmp_path):
    larger = make_clip(tmp_path / "clip", image_size=64, patch_size=16)
    options = {"train_dataloader.dataset.crops_per_image": 2, "train_cfg.max_epochs": 0.25}
    dataset = train(run_config(larger, photos, tmp_path, options=options)).train_loop.dataset
    draws = [Draw(image, 1) for image in range(16)]
    teachers = ImageCrops(photos, (64, 64), crops_per_image=2)[draws]["inputs"].float()
    error = dataset[draws]["inputs"] - resize(teachers, (32, 32))
    assert error.abs().mean() < 1.5  # of 255: the same boxes and flips


def test_another_normalisation_is_refused_with_the_options_that_fix_it(
    trained, clip, photos, tmp_path, refused, cmtmae
):
    spec, state = read_encoder(trained / "stage2")
    start = tmp_path / "start.safetensors"
    write_encoder(start, EncoderWeights(replace(spec, mean=(0.5,) * 3, std=(0.25,) * 3), state))
    config = run_config(clip, photos, tmp_path, options={"train_cfg.max_epochs": 0.25})
    config.model.backbone.init_cfg = dict(type="Pretrained", checkpoint=str(start))
    config.dump(tmp_path / "config.py")
    advice = refused("train", tmp_path / "config.py").partition("Add ")[2].split()
    cmtmae("train", tmp_path / "config.py", *advice)
    assert read_encoder(tmp_path / "stage1").spec.std == (0.25,) * 3


def test_teachers_at_other_scales_share_no_store(clip, photos, tmp_path):
    fixed = {"train_dataloader.dataset.crops_per_image": 1, "train_cfg.max_epochs": 0.25}
    for size, scale in ((32, 1), (16, 2)):
        options = {"model.backbone.img_size": size, "model.target_generator.scale": scale}
        config = run_config(clip, photos, tmp_path, options=fixed | options)
        config.work_dir = str(tmp_path / str(size))
        _, features = train(config).train_loop.dataset.stores["teacher_outputs"].read([0])
        assert features.shape[1] == 1 + (size // 8) ** 2


@pytest.mark.parametrize("is_persistent", [False, True])
def test_the_loader_gives_the_same_steps_across_an_epochs_end(
    clip, photos, tmp_path, is_persistent
):
    loader = build_runner(run_config(clip, photos, tmp_path)).train_dataloader
    loader.persistent_workers = is_persistent
    whole = [batch["inputs"] for batch in loader.stream(0, 8)]
    for start, stop in ((1, 3), (3, 6)):
        part = [batch["inputs"] for batch in loader.stream(start, stop)]
        assert torch.equal(torch.stack(part), torch.stack(whole[start:stop]))
