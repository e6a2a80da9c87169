"""`cmtmae doctor --train`."""

import json

import pytest
import torch

from cmtmae_mm.cli import main
from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.doctor import rehearsal
from cmtmae_mm.doctor.numerics import check_numerics
from cmtmae_mm.engine.launch import train
from cmtmae_mm.engine.optim.wrapper import GuardedOptimWrapper
from tests.support import DECODER, make_model, run_config


@pytest.fixture(autouse=True)
def without_a_compiler():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(rehearsal, "launch", train)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two devices")
def test_two_ranks_rehearse_a_saved_config_and_leave_its_run_alone(mini_run, cmtmae):
    before = snapshot(mini_run)
    small = "train_dataloader.batch_size=2", "train_cfg.max_epochs=500"
    options = "--devices", 2, "--json", "--cfg-options", *small
    found = json.loads(cmtmae("doctor", "--train", mini_run / "stage2.py", *options))
    assert snapshot(mini_run) == before
    assert found.keys() == {
        "images_per_second",
        "peak_gib",
        "loader_images_per_second",
        "days",
        "checks",
    }
    assert found["days"] == pytest.approx(500 * 16 / found["images_per_second"] / 86_400)
    assert found["checks"].keys() == {"loader", "resume", "bf16", "compiled"}
    assert found["checks"]["resume"]
    assert found["checks"]["bf16"]
    assert 0.1 < found["peak_gib"] < 20


def test_without_imagenet_the_days_are_still_imagenets(in_this_process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {"model.backbone": dict(arch="mini", img_size=32, patch_size=8), "model.neck": DECODER}
    found = rehearsal.rehearse("mae_vit-b.py", 1, None, small | {"train_dataloader.batch_size": 2})
    assert (list(found.trials), found.images_seen) == ([1], 800 * 1_281_167)
    assert "There is no data/imagenet/train" in found.notes[-1]
    assert not list(tmp_path.iterdir())


def test_a_lost_optimiser_state_and_a_slow_loader_are_problems(
    in_this_process, clip, photos, tmp_path, monkeypatch, cmtmae
):
    monkeypatch.setattr(GuardedOptimWrapper, "load_state_dict", lambda *_: None)
    monkeypatch.setattr("cmtmae_mm.doctor.trial._loader_speed", lambda loop: 0.5)
    run_config(clip, photos, tmp_path).dump(tmp_path / "config.py")
    out = cmtmae("doctor", "--train", tmp_path / "config.py")
    assert "problem A resumed run does not repeat" in out
    assert "problem The loader gives 0.5 images/s" in out
    assert "ok      Stage 2: " in out


def test_the_loaders_speed_is_the_one_that_it_has(
    in_this_process, clip, photos, tmp_path, monkeypatch
):
    """On a clock that only loading moves, at 100 images a second."""
    now, crop = [0.0], ImageCrops.crop
    monkeypatch.setattr(ImageCrops, "crop", lambda *args: now.append(now[-1] + 0.01) or crop(*args))
    monkeypatch.setattr("cmtmae_mm.doctor.trial.perf_counter", lambda: now[-1])
    run_config(clip, photos, tmp_path, 1, {"train_dataloader.num_workers": 0}).dump(
        tmp_path / "c.py"
    )
    found = rehearsal.rehearse(str(tmp_path / "c.py"), 1, None, {}).as_json()
    assert found["loader_images_per_second"] == pytest.approx(100)


@pytest.mark.parametrize("fault", ["bf16", "compiled"])
def test_a_wrong_kernel_shows_in_the_gradient(clip, fault):
    model = make_model(clip, stage=2)

    def spoil(block, inputs, tokens):
        is_active = model.is_compiled if fault == "compiled" else tokens.dtype == torch.bfloat16
        tokens.register_hook(lambda gradient: -gradient if is_active else gradient)

    model.neck.decoder_embed.register_forward_hook(
        lambda *args: spoil(*args) if args[2].requires_grad else None
    )
    assert {check.name for check in check_numerics(model, "fp32") if not check.passed} == {fault}


def test_the_compiled_check_traces_the_blocks_and_has_the_teacher_unrounded(clip):
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        mixed, compiled = check_numerics(make_model(clip), "fp32")
    assert graphs
    assert compiled.text.endswith("its gradient 0.00%.")
    assert not mixed.text.endswith("its gradient 0.00%.")


def test_a_users_own_part_is_checked_and_json_keeps_the_notes(
    in_this_process, clip, photos, tmp_path, capsys
):
    options = {"custom_imports.imports": ["cmtmae_mm", "ablation.readings"]}
    options |= {
        "model.masker": dict(type="MaskerWithoutOutliers"),
        "optim_wrapper.accumulative_counts": 4,
    }
    run_config(clip, photos, tmp_path, 1, options).dump(tmp_path / "config.py")
    assert main(["doctor", "--train", str(tmp_path / "config.py"), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["checks"]["bf16"]
    assert "The trial accumulates 2 batches" in err
    assert "Warning" not in err


def test_options_that_would_be_ignored_are_refused(refused):
    assert "go with --train" in refused("doctor", "--devices", 2)
    assert "Give a pre-training config" in refused(
        "doctor", "--train", "benchmarks/linear_vit-b_in1k.py"
    )
    assert "--devices is 0" in refused("doctor", "--train", "--devices", 0)
