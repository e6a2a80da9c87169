"""mmpretrain's analysis and visualisation scripts, on our configs and logs."""

import json
import math
import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import mmpretrain
import numpy as np
import pytest
from PIL import Image

import cmtmae_mm
from tests.benchmarks.tiny_configs import class_folders, tiny_config
from tests.support import ROOT, Watch, run_config, train

TOOLS = Path(mmpretrain.__file__).parent / ".mim/tools"


@pytest.fixture
def tool(monkeypatch, tmp_path, capsys):
    def call(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(next(TOOLS.glob(f"*/{name}.py"))), run_name="__main__")
        return capsys.readouterr().out

    return call


def test_the_time_of_a_step_is_that_of_the_logged_speed(tool, trained):
    (log,) = trained.glob("stage1/*/vis_data/scalars.json")
    speeds = [json.loads(line)["images_per_second"] for line in log.read_text().splitlines()]
    expected = np.mean([4 / speed for speed in speeds])
    assert f"average iter time: {expected:.4f}" in tool("analyze_logs", "cal_train_time", log)


@pytest.mark.parametrize(
    ("config", "epochs", "peak"),
    [
        ("cmtmae_vit-mini_stage1.py", 5, 1e-3),
        ("benchmarks/linear_vit-mini_imagenette.py", 3, 3.2),
        ("benchmarks/finetune_vit-mini_imagenette.py", 3, 1e-3),
    ],
)
def test_the_schedule_is_drawn_for_each_step(tool, monkeypatch, config, epochs, peak):
    monkeypatch.setattr("matplotlib.axes.Axes.plot", plot := Mock())
    options = "--dataset-size", 640, "--not-show", "--cfg-options", "train_dataloader.batch_size=32"
    tool("vis_scheduler", ROOT / "configs" / config, *options)
    rates, steps = plot.call_args.args[0], 20 * epochs
    rise = int(np.argmax(rates)) + 1
    falling = [(1 + math.cos(math.pi * i / (steps - rise))) / 2 for i in range(steps - rise)]
    assert rates == pytest.approx([peak * x for x in (*np.arange(1, rise + 1) / rise, *falling)])


def test_no_schedule_is_drawn_for_an_unknown_number_of_images(tool):
    with pytest.raises(cmtmae_mm.UserError, match="--dataset-size"):
        tool("vis_scheduler", ROOT / "configs/cmtmae_vit-mini_stage1.py", "--not-show")


@pytest.mark.parametrize(
    "config", ["cmtmae_vit-mini_stage1", "benchmarks/linear_vit-mini_imagenette"]
)
def test_the_data_set_can_be_browsed_in_its_own_colours(tool, tmp_path, config):
    (tmp_path / "photos/train/red").mkdir(parents=True)
    (tmp_path / "photos/train/also-red").mkdir()
    for name in ("red/0", "also-red/1"):
        Image.new("RGB", (300, 300), "red").save(tmp_path / f"photos/train/{name}.png")
    root = f"train_dataloader.dataset.data_root={tmp_path / 'photos'}"
    options = "-n", 2, "--mode", "original", "--not-show", "-o", "out", "--cfg-options", root
    tool("browse_dataset", ROOT / f"configs/{config}.py", *options)
    pictures = [np.array(Image.open(file)) for file in (tmp_path / "out").iterdir()]
    assert [np.median(each, (0, 1))[:3].tolist() for each in pictures] == [[255, 0, 0]] * 2


def test_t_sne_gets_the_encoders_features(tool, clip, photos, trained, tmp_path, monkeypatch):
    # The script passes `n_iter`, which current scikit-learn does not take.
    tsne = Mock(**{"return_value.fit_transform": lambda features: features[:, :2]})
    monkeypatch.setattr("sklearn.manifold.TSNE", tsne)
    data = class_folders(tmp_path / "data", ["dark", "grey"], copies=1)
    size = {"test_dataloader.dataset.pipeline.2.crop_size": 32}
    tiny_config("linear", data, tmp_path, size).dump(tmp_path / "linear.py")
    run_config(clip, photos, tmp_path).dump(tmp_path / "pretrain.py")
    options = "--test-cfg", "linear.py", "--work-dir", "out", "--device", "cpu"
    tool("vis_tsne", "pretrain.py", "--checkpoint", trained / "stage1/step_8.pth", *options)
    (features,) = (tmp_path / "out").glob("*/*.npy")
    encoder = cmtmae_mm.load_encoder(trained / "stage1")
    grey = encoder.normalise(encoder.normalise.mean.new_full((1, 3, 32, 32), 20))
    np.testing.assert_allclose(np.load(features)[1], encoder(grey)[0].mean(0).detach(), atol=1e-4)
    assert features.with_suffix(".png").exists()


def test_a_users_scalars_reach_the_log(clip, photos, tmp_path):
    def report(runner):
        runner.message_hub.update_scalars({"train/tens": 10.0 * runner.iter, "bare": 0.5})

    train(run_config(clip, photos, tmp_path), Watch(report))
    (scalars,) = tmp_path.glob("stage1/*/vis_data/scalars.json")
    (log,) = tmp_path.glob("stage1/*/*.log")
    rows = list(map(json.loads, scalars.read_text().splitlines()))
    assert [(row["step"], row["tens"], row["bare"]) for row in rows] == [
        (step, 10 * (step - 1), 0.5) for step in (1, 3, 6, 8)
    ]
    assert "tens 70, bare 0.5" in log.read_text()
