"""No file is destroyed, no run changes its data, and no limit ends in a traceback."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cmtmae_mm import UserError, pretrain
from cmtmae_mm.data import decode
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.pretraining.hooks.progress import ProgressHook
from cmtmae_mm.weights.checkpoints import read_checkpoint
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.support import Watch, assert_same_bits, final_state, run_config, stop_at, train

FIXED = {"train_dataloader.dataset.crops_per_image": 1}


@pytest.fixture
def own(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


def test_an_output_replaces_only_its_own_kind(mini_run, own, tmp_path, cmtmae, refused):
    encoder, photo = shutil.copy(mini_run / "encoder.safetensors", tmp_path), own / "cat/0.jpg"
    np.savez(other := tmp_path / "other.npz", mine=[1])
    before = [Path(path).read_bytes() for path in (encoder, photo, other)]
    for output in (encoder, photo, other):
        assert "did not write" in refused("embed", encoder, own, "-o", output)
        assert "did not write" in refused("show", mini_run, own / "cat/1.jpg", "-o", output)
    assert "is a folder" in refused("embed", encoder, own, "-o", ".")
    assert before == [Path(path).read_bytes() for path in (encoder, photo, other)]
    for pool in ("patches", "mean"):
        cmtmae("embed", encoder, own, "-o", tmp_path / "f.npz", "--pool", pool)
        cmtmae("show", mini_run, photo, "-o", tmp_path / "panels.png")
    assert "one of the images" in refused(
        "show", mini_run, tmp_path / "panels.png", "-o", tmp_path / "panels.png"
    )


def test_a_passing_read_error_and_a_cut_store_leave_no_trace(clip, photos, tmp_path, monkeypatch):
    train(run_config(clip, photos, tmp_path / "sound", options=FIXED))
    failures, opened = [OSError(errno.EIO, "Input/output error")], decode.bytes_of

    def flaky(source):
        if failures and source.name == "3.jpg":
            raise failures.pop()
        return opened(source)

    monkeypatch.setattr(decode, "bytes_of", flaky)
    config = run_config(clip, photos, tmp_path / "flaky", options=FIXED)
    with pytest.raises(Interrupted):
        train(config, stop_at(5))
    (chunk,) = tmp_path.glob("flaky/teacher_store/*/*.npy")
    os.truncate(chunk, 1000)
    train(config)
    assert not failures
    torch.testing.assert_close(final_state(tmp_path / "flaky"), final_state(tmp_path / "sound"))


def test_both_stages_keep_the_runs_own_list(clip, own, trained, tmp_path, capsys):
    add = Watch(lambda runner: runner.iter == 2 and shutil.copy(own / "cat/0.jpg", own / "a.jpg"))
    train(run_config(clip, own, tmp_path, 1), add)
    train(run_config(clip, own, tmp_path, 2))
    assert "ignores the new a.jpg" in capsys.readouterr().out
    assert_same_bits(final_state(tmp_path / "stage2"), final_state(trained / "stage2"))


def test_a_vanished_folder_is_saved_and_resumed(clip, own, trained, tmp_path):
    class Vanish(Watch):
        def after_train_iter(self, runner, **kwargs):
            if runner.iter == 2:
                own.rename(tmp_path / "away")

    with pytest.raises(UserError, match="No readable image"):
        train(run_config(clip, own, tmp_path), Vanish(bool))
    assert read_checkpoint(tmp_path).step == 3
    (tmp_path / "away").rename(own)
    train(run_config(clip, own, tmp_path))
    assert_same_bits(final_state(tmp_path), final_state(trained / "stage1"))


def test_a_stopped_run_reports_its_step_and_a_copy_keeps_to_itself(
    clip, own, tmp_path, monkeypatch, capsys
):
    options = dict(teacher=str(clip), epochs=4, batch_size=4, image_size=16, recipe="paper")
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(ProgressHook, "before_train_iter", stop_at(3).before_train_iter)
        pretrain(own, tmp_path / "run", **options)
    assert "stage 1, step 3 of 8" in (tmp_path / "run/report.html").read_text()
    assert " in all" in capsys.readouterr().out
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    (copy / "stage1.py").write_bytes(b"\xef\xbb\xbf" + (copy / "stage1.py").read_bytes())
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*")}
    (own / "cat/0.jpg").unlink()
    for stage in (1, 2):
        runner = train(load_config(copy / f"stage{stage}.py"))
    assert (len(runner.train_loop.dataset), list(runner.train_loop.damaged)) == (16, [8])
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*")}

    encoder = pretrain(own, copy, **options)
    os.truncate(encoder, 1000)
    assert_same_bits(
        read_encoder(pretrain(own, copy, **options)).state, read_encoder(copy / "stage2").state
    )
    os.truncate(copy / "request.json", 9)
    with pytest.raises(UserError, match=r"request\.json is damaged"):
        pretrain(own, copy, **options)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(
            ("--epochs", "1e-9"),
            ("--epochs", "1e308"),
            ("--image-size", 4096),
            ("--image-size", 100000),
        ),
        *(("--batch-size", 10**9), ("--devices", 1000), ("--bands", "0,1,2"), ("--range", "5:5")),
    ],
)
def test_a_limit_is_a_quick_refusal_that_hides_no_images(own, refused, flag, value):
    message = refused("pretrain", own, "--work-dir", own / "cat", flag, value)
    assert flag.strip("-").replace("image-size", "image size") in message
    assert len(find_images(own)) == 16


def test_an_export_to_a_full_disk_is_a_message(mini_run, refused, tmp_path):

    limit, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limit[1]))
    try:
        assert "Could not write" in refused(
            "export", mini_run, "--to", "timm", "-o", tmp_path / "out"
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


def test_names_that_the_locale_cannot_spell(clip, own, tmp_path):
    images, folder = own.rename(tmp_path / os.fsdecode(b"caf\xe9")), tmp_path / "é"
    options = ["--teacher", clip, "--epochs", "1", "--image-size", "16", "--work-dir", folder]
    done = subprocess.run(
        [sys.executable, "-m", "cmtmae_mm", "pretrain", images, *options],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        capture_output=True,
    )
    assert (done.returncode, b"Traceback" in done.stderr) == (0, False), done.stderr[-2000:]
    assert read_encoder(folder).spec.image_size == (16, 16)
    assert Image.open(next(folder.rglob("panels_0.png"))).mode == "RGB"


def test_an_edited_work_dir_is_kept(mini_run, tmp_path):
    folder, elsewhere = tmp_path / "run", str(tmp_path / "elsewhere")
    folder.mkdir()
    shutil.copy(mini_run / "request.json", folder)
    text = (mini_run / "stage1.py").read_text().replace(str(mini_run), str(folder))
    (folder / "stage1.py").write_text(f"{text}\nwork_dir = {elsewhere!r}\n")
    config = load_config(folder / "stage1.py")
    assert config.work_dir == elsewhere
    assert config.default_hooks.monitor.report == str(folder / "report.html")
