"""`cmtmae doctor --train`."""

import json

import pytest
import torch

from cmtmae_mm.cli import main
from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.doctor import rehearsal
from cmtmae_mm.engine.launch import train
from cmtmae_mm.engine.optim.wrapper import GuardedOptimWrapper
from tests.pretraining.forked_ranks import fork_ranks
from tests.support import ARCH, DECODER, run_config


@pytest.fixture(autouse=True)
def without_a_compiler():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(rehearsal, "launch", train)


@pytest.fixture
def tiny_config(clip, photos, tmp_path, in_this_process):
    """Writes a tiny config with these options, and returns its file."""

    def write(options=None):
        run_config(clip, photos, tmp_path, 1, options).dump(tmp_path / "config.py")
        return tmp_path / "config.py"

    return write


def modification_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two devices")
def test_two_ranks_rehearse_a_saved_config_and_leave_its_run_alone(mini_run, cmtmae, monkeypatch):
    fork_ranks(monkeypatch)
    before = modification_times(mini_run)
    changes = ["train_dataloader.batch_size=2", "train_cfg.max_epochs=500"]
    options = ["--devices", 2, "--json", "--cfg-options", *changes]
    report = json.loads(cmtmae("doctor", "--train", mini_run / "stage2.py", *options))
    assert modification_times(mini_run) == before
    assert report.keys() == {
        "images_per_second",
        "peak_gib",
        "loader_images_per_second",
        "days",
        "checks",
    }
    assert report["days"] == pytest.approx(500 * 16 / report["images_per_second"] / 86_400)
    assert report["checks"].keys() == {"loader", "resume", "bf16", "compiled"}
    assert report["checks"]["resume"]
    assert report["checks"]["bf16"]
    assert 0.1 < report["peak_gib"] < 20


def test_without_imagenet_the_days_are_still_imagenets(
    in_this_process, tmp_path, monkeypatch, cmtmae
):
    monkeypatch.chdir(tmp_path)
    small = [
        f"model.backbone={dict(arch=dict(ARCH, _delete_=True), img_size=32, patch_size=8)}",
        f"model.neck={DECODER}",
        "train_dataloader.batch_size=2",
    ]
    out = cmtmae("doctor", "--train", "mae_vit-b.py", "--devices", 1, "--cfg-options", *small)
    assert "ok      Stage 1: " in out
    assert "Stage 2" not in out
    assert f"The schedule's {800 * 1_281_167:,} images" in out
    assert "There is no data/imagenet/train" in out.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_a_lost_optimiser_state_and_a_slow_loader_are_problems(tiny_config, monkeypatch, capsys):
    """The loader's clock moves only when a crop is loaded, by two seconds."""
    seconds, real_crop = 0.0, ImageCrops.crop

    def slow_crop(*arguments):
        nonlocal seconds
        seconds += 2
        return real_crop(*arguments)

    monkeypatch.setattr(ImageCrops, "crop", slow_crop)
    monkeypatch.setattr("cmtmae_mm.doctor.trial.perf_counter", lambda: seconds)
    monkeypatch.setattr(GuardedOptimWrapper, "load_state_dict", lambda *arguments: None)
    config = tiny_config({"train_dataloader.num_workers": 0})
    assert main(["doctor", "--train", str(config), "--json"]) == 0
    out, findings = capsys.readouterr()
    assert json.loads(out)["loader_images_per_second"] == pytest.approx(0.5)
    assert "problem The loader gives 0.5 images/s" in findings
    assert "problem A resumed run does not repeat" in findings
    assert "ok      Stage 2: " in findings


def test_a_users_own_part_is_checked_and_json_keeps_the_notes(tiny_config, capsys):
    config = tiny_config(
        {
            "custom_imports.imports": ["cmtmae_mm", "ablation.readings"],
            "model.masker": dict(type="MaskerWithoutOutliers"),
            "optim_wrapper.accumulative_counts": 4,
        }
    )
    assert main(["doctor", "--train", str(config), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["checks"]["bf16"]
    assert "The trial accumulates 2 batches" in err
    assert "Warning" not in err


def test_options_that_would_be_ignored_are_refused(refused):
    downstream = "benchmarks/linear_vit-b_in1k.py"
    assert "go with --train" in refused("doctor", "--devices", 2)
    assert "Give a pre-training config" in refused("doctor", "--train", downstream)
    assert "--devices is 0" in refused("doctor", "--train", "--devices", 0)
