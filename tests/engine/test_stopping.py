"""Signals, and what a run that did not finish allows."""

import os
import pty
import shutil
import signal
import subprocess
import time

import pytest
import torch

from cmtmae_mm import pretrain
from cmtmae_mm.engine import launch
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.errors import Interrupted, UserError
from cmtmae_mm.pretraining.hooks.monitor import MonitorHook
from cmtmae_mm.weights.checkpoints import checkpoints_in, read_checkpoint
from tests.support import (
    ROOT,
    Watch,
    assert_same_bits,
    final_state,
    launcher_env,
    run_config,
    stop_at,
    train,
)


@pytest.fixture(autouse=True)
def hearing_hang_ups():
    """The tests themselves may run under nohup."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_stage_2_refuses_an_unfinished_folder_and_takes_a_named_file(
    clip, photos, trained, tmp_path
):
    with pytest.raises(Interrupted):
        train(run_config(clip, photos, tmp_path), stop_at(3))
    shutil.copy(trained / "stage1/encoder.safetensors", tmp_path / "stage1")  # an earlier run's
    with pytest.raises(UserError, match="unfinished: it stopped at step 3 of 8") as refusal:
        train(run_config(clip, photos, tmp_path, 2))
    assert not checkpoints_in(tmp_path / "stage2")
    key, file = str(refusal.value).split()[-1].split("=")
    assert train(run_config(clip, photos, tmp_path, 2, {key: file})).iter == 8


def test_a_hook_may_end_stage_1_but_a_damaged_last_checkpoint_does_not(clip, photos, tmp_path):
    early = Watch(lambda runner: setattr(runner.train_loop, "stop_training", runner.iter == 4))
    train(run_config(clip, photos, tmp_path, 1, {"default_hooks.checkpoint.steps": 2}), early)
    assert train(run_config(clip, photos, tmp_path, 2)).iter == 8
    shutil.rmtree(tmp_path / "stage2")
    (tmp_path / "stage1/step_5.pth").write_bytes(b"cut")
    with pytest.raises(UserError, match="stopped at step 4 of 8"):
        train(run_config(clip, photos, tmp_path, 2))


def test_a_signal_saves_before_the_report_and_loses_no_measurement(
    clip, photos, tmp_path, monkeypatch
):
    def count_checkpoints(hook, runner, step, warning):
        seen.append((step, len(checkpoints_in(tmp_path / "stage1"))))

    seen = []
    monkeypatch.setattr(MonitorHook, "_write_report", count_checkpoints)
    config = run_config(
        clip, photos, tmp_path, 1, {"default_hooks.monitor": dict(type="MonitorHook", times=2)}
    )
    with pytest.raises(Interrupted) as stop:
        train(config, stop_at(4, signal.SIGHUP))
    assert (seen, stop.value.exit_code) == ([(0, 0), (4, 1)], 129)
    history = train(config).train_loop.history
    assert [row["step"] for row in history if "effective_rank" in row] == [0, 4, 8]


def test_a_resume_in_another_split_is_told_how_to_keep_the_batch(clip, photos, tmp_path):
    whole = {"train_dataloader.batch_size": 2, "optim_wrapper.accumulative_counts": 2}
    train(run_config(clip, photos, tmp_path / "whole", 1, whole))
    with pytest.raises(Interrupted):
        train(run_config(clip, photos, tmp_path, 1, whole), stop_at(3))
    cures = {2: "", 3: "train_dataloader.batch_size=2 "}
    for size, smaller in cures.items():
        with pytest.raises(
            UserError, match=f"options {smaller}optim_wrapper.accumulative_counts=2$"
        ):
            train(run_config(clip, photos, tmp_path, 1, {"train_dataloader.batch_size": size}))
    train(run_config(clip, photos, tmp_path, 1, whole))
    assert_same_bits(final_state(tmp_path), final_state(tmp_path / "whole"))


@pytest.mark.parametrize("nohup", [False, True], ids=["saves", "nohup-goes-on"])
def test_a_dropped_connection_under_the_launcher(clip, photos, tmp_path, nohup):
    """The terminal goes, so that every print fails, and the launcher gets SIGHUP."""
    options = {"train_cfg.max_epochs": 25 if nohup else 10_000, "train_cfg.log_interval": 1}
    run_config(clip, photos, tmp_path, 1, options).dump(tmp_path / "stage1.py")
    ours, terminal = pty.openpty()
    command = [ROOT / "tools/dist_train.sh", tmp_path / "stage1.py", "1"]
    if nohup:
        command.insert(0, "nohup")
    job = subprocess.Popen(
        command, env=launcher_env(), stdout=terminal, stderr=terminal, cwd=tmp_path
    )
    try:
        while not any("step 2/" in log.read_text() for log in tmp_path.glob("stage1/*/*.log")):
            assert job.poll() is None
            time.sleep(0.02)
        os.close(ours)
        time.sleep(0 if nohup else 0.5)
        job.send_signal(signal.SIGHUP)
        code = job.wait(120)
    finally:
        job.terminate()
        os.close(terminal)
    step = read_checkpoint(tmp_path / "stage1").step
    if nohup:
        assert (code, step) == (0, 100)
    else:
        assert code != 0
        assert 2 <= step < 40_000


def test_pretrain_goes_on_with_fewer_devices_and_the_same_batch(
    clip, photos, tmp_path, monkeypatch
):
    def stopped_on_two(config, devices, options):
        """One process stands in for the two."""
        train(load_config(config, {"optim_wrapper.accumulative_counts": 2}), stop_at(1))

    options = dict(
        teacher=str(clip), model="mini", recipe="paper", epochs=2, batch_size=8, image_size=16
    )
    monkeypatch.setattr("cmtmae_mm.viz.report.draw_charts", lambda *given: [])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr("cmtmae_mm.pretraining.pipeline.train", stopped_on_two)
        pretrain(photos, tmp_path, devices=2, **options)
    with pytest.raises(UserError, match="8 images a step, which --devices must divide"):
        pretrain(photos, tmp_path, devices=3, **options)
    monkeypatch.chdir(clip.parent)  # the teacher is the same under another spelling
    pretrain(photos, tmp_path, **options | {"teacher": f"./{clip.name}"})
    run = read_checkpoint(tmp_path).record
    assert (run.model["stage"], run.settings["images_per_step"]) == (2, 8)


def test_several_devices_leave_the_callers_signal_handlers(tmp_path, monkeypatch):
    def launcher(*arguments):
        """As torch's does, it sets handlers and leaves them."""
        for number in (signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, print)
        return lambda *command: None

    monkeypatch.setattr(launch, "elastic_launch", launcher)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    (tmp_path / "run.py").write_text(f"model = dict(type='CMTMAE')\nwork_dir = {str(tmp_path)!r}")
    before = list(map(signal.getsignal, (signal.SIGTERM, signal.SIGQUIT)))
    launch.train(tmp_path / "run.py", processes=2)
    assert list(map(signal.getsignal, (signal.SIGTERM, signal.SIGQUIT))) == before
