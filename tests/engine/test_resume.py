import errno
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cmtmae_mm import UserError
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.runtime.locks import WORK_FOLDER_MARK
from tests.support import (
    Watch,
    assert_same_bits,
    final_state,
    make_clip,
    run_config,
    stop_at,
    train,
)


def saved(folder):
    return sorted(path.name for path in folder.rglob("*.pth*"))


@pytest.fixture
def half_run(clip, photos, tmp_path):
    """Stopped after step 5, with step 4 saved too."""
    with pytest.raises(Interrupted):
        train(
            run_config(clip, photos, tmp_path, options={"default_hooks.checkpoint.steps": 2}),
            stop_at(5),
        )
    assert saved(tmp_path) == ["step_4.pth", "step_5.pth"]
    return tmp_path


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_rerun_ends_bit_equal(clip, photos, trained, tmp_path, number):
    config = run_config(clip, photos, tmp_path, 2, {"stage1_from": str(trained / "stage1")})
    with pytest.raises(Interrupted) as stop:
        train(config, stop_at(3, number))
    assert (stop.value.exit_code, saved(tmp_path)) == (128 + number, ["step_3.pth"])
    config.stage1_from = "gone"
    train(config)
    assert_same_bits(final_state(tmp_path), final_state(trained))


def test_checkpoints_are_taken_by_time(clip, photos, tmp_path):
    train(run_config(clip, photos, tmp_path, options={"default_hooks.checkpoint.minutes": 0}))
    assert saved(tmp_path) == ["step_7.pth", "step_8.pth"]


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_newest_checkpoint_gives_way(clip, photos, trained, half_run, capsys, damage):
    newest = half_run / "stage1" / "step_5.pth"
    content = newest.read_bytes()
    weights = final_state(newest)["backbone.cls_token"].numpy().tobytes()
    spoiled = {
        "cut": content[:5000],
        "flipped": content.replace(weights, weights[::-1]),
        "empty": b"",
    }
    newest.write_bytes(spoiled[damage])
    train(run_config(clip, photos, half_run))
    assert "step_5.pth is damaged" in capsys.readouterr().out
    assert_same_bits(final_state(half_run), final_state(trained / "stage1"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(clip, photos, half_run, monkeypatch):
    def fill_disk(backend, content, path):
        Path(path).write_bytes(content[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    before = final_state(half_run)
    monkeypatch.setattr("mmengine.fileio.LocalBackend.put", fill_disk)
    with pytest.raises(UserError, match=r"step_8\.pth: No space left"):
        train(run_config(clip, photos, half_run))
    assert saved(half_run) == ["step_4.pth", "step_5.pth"]
    assert_same_bits(final_state(half_run), before)


def test_changes_are_refused_with_the_reason(clip, photos, half_run):
    more = shutil.copytree(photos, half_run / "more")
    shutil.copy(more / "cat" / "0.jpg", more)
    changes = {
        "model.masker.ratio": (0.5, r"ratio was 0\.75 and is now 0\.5"),
        "train_dataloader.batch_size": (8, "images per step was 4"),
        "train_cfg.max_epochs": (3, "max_epochs was 2"),
        "train_dataloader.dataset.data_root": (str(more), "16 files.*17 files"),
        "model.target_generator.pretrained": (
            str(make_clip(half_run / "other", seed=1)),
            "teacher's fingerprint",
        ),
        "resume": (False, "holds an earlier run"),
    }
    for key, (value, reason) in changes.items():
        with pytest.raises(UserError, match=reason):
            train(run_config(clip, photos, half_run, options={key: value}))
    assert saved(half_run) == ["step_4.pth", "step_5.pth"]


def test_moved_data_and_teacher_and_speed_settings_still_resume(clip, photos, trained, half_run):
    moved = [shutil.copytree(folder, half_run / "moved" / folder.name) for folder in (clip, photos)]
    train(run_config(*moved, half_run, options={"model.backbone.with_cp": True}))
    torch.testing.assert_close(final_state(half_run), final_state(trained / "stage1"))


def test_a_live_work_folder_is_refused(clip, photos, half_run):
    hold = """
import fcntl, sys
file = open(sys.argv[1], "w")
fcntl.lockf(file, fcntl.LOCK_EX)
print(flush=True)
input()
"""
    command = [sys.executable, "-c", hold, half_run / "stage1" / WORK_FOLDER_MARK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(UserError, match="Another run is using"):
            train(run_config(clip, photos, half_run))
        other.communicate(b"\n")


def test_a_checkpoint_is_plain_data_with_a_version_and_no_teacher(clip, trained):
    checkpoint = torch.load(trained / "stage2" / "step_8.pth", weights_only=True)
    run = checkpoint["meta"]["cmtmae"]
    assert (run["format_version"], run["teacher"]["name"]) == (4, f"local-dir:{clip}")
    assert len(run["teacher"]["fingerprint"]) == 16
    assert not [name for name in checkpoint["state_dict"] if "target_generator" in name]


def test_a_file_from_elsewhere_starts_a_folder_but_never_overrides_it(clip, photos, half_run):
    options = {"load_from": str(half_run / "stage1" / "step_4.pth")}
    config = run_config(clip, photos, half_run / "other", options=options)
    with pytest.raises(Interrupted):
        train(config, stop_at(6))
    starts = Watch(lambda runner: runner.iter)
    train(config, starts)
    assert starts.seen[0] == 6


def test_weights_carry_over_to_a_run_with_another_rate(clip, photos, half_run):
    last = half_run / "stage1" / "step_5.pth"
    options = {"load_from": str(last), "resume": False, "optim_wrapper.optimizer.lr": 0}
    train(run_config(clip, photos, half_run / "other", options=options))
    assert_same_bits(final_state(half_run / "other"), final_state(last))
