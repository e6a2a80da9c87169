import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import cmtmae_mm
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.models.from_checkpoint import load_pretraining_model
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import read_checkpoint
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.support import assert_same_bits, centre_crop, final_state


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_finished_run_says_so_and_changes_nothing(mini_run, photos, clip, capsys):
    before = snapshot(mini_run)
    options = dict(teacher=str(clip), epochs=2, batch_size=8, val=photos, model="mini")
    options["recipe"] = "paper"
    assert cmtmae_mm.pretrain(photos, mini_run, **options) == mini_run / "encoder.safetensors"
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(cmtmae_mm.UserError, match=r"--epochs was 2\.0 and is now 4"):
        cmtmae_mm.pretrain(photos, mini_run, **options | dict(epochs=4))
    assert snapshot(mini_run) == before


def test_the_saved_configs_repeat_the_run(mini_run, tmp_path, cmtmae):
    report = f"default_hooks.monitor.report={tmp_path / 'report.html'}"
    cmtmae("train", mini_run / "stage2.py", "--work-dir", tmp_path, "--cfg-options", report)
    assert_same_bits(read_encoder(tmp_path).state, read_encoder(mini_run).state)


def test_the_default_recipe_with_init_and_a_non_square_size(
    trained, photos, clip, tmp_path, cmtmae
):
    options = ["--teacher", clip, "--epochs", 2, "--batch-size", 16, "--image-size", "32x48"]
    out = cmtmae("pretrain", photos, "--work-dir", tmp_path, "--init", trained, *options)
    assert "Loaded 30 of 30 tensors" in out
    assert "Stage 2 step 1/1" in out
    assert out.count("Storing 16 crops at a time, each seen up to 12 times") == 2
    assert load_config(tmp_path / "stage2.py").model.head.visible_weight > 0
    (spec, state), name = read_encoder(tmp_path), "layers.0.attn.qkv.weight"
    assert (spec.width, spec.grid) == (32, (4, 6))
    assert 0 < (state[name] - read_encoder(trained).state[name]).abs().max() < 0.01


def test_probe_prints_only_json(mini_run, photos, tmp_path, cmtmae):
    val = shutil.copytree(photos, tmp_path / "val")
    (val / "cat" / "empty.jpg").touch()
    (val / "cat" / "0.jpg").rename(val / "astronaut" / "mislabelled.jpg")
    scores = json.loads(cmtmae("probe", mini_run, "--train", photos, "--val", val, "--json"))
    assert scores.pop("per_class") == {
        "astronaut": pytest.approx(dict(images=9, knn=800 / 9, linear=800 / 9)),
        "cat": dict(images=7, knn=100, linear=100),
    }
    expected = dict(knn=93.75, linear=93.75, majority=56.25, balanced=(100 + 800 / 9) / 2)
    expected |= dict(knn_standardised=93.75, seen=100 * 0.875**2 * 64 / 80)
    assert scores == pytest.approx(expected)
    table = cmtmae("probe", mini_run, "--train", photos, "--val", val)
    assert ["astronaut", "9", "88.9%", "88.9%"] in [line.split() for line in table.splitlines()]


@pytest.mark.parametrize("pool", ["mean", "cls", "patches"])
def test_embed(mini_run, photos, tmp_path, cmtmae, pool):
    folder = shutil.copytree(photos, tmp_path / "été [1]")
    (folder / "astronaut" / "0.jpg").write_bytes(b"junk")
    out = cmtmae("embed", mini_run, folder, "-o", tmp_path / "out.npz", "--pool", pool)
    assert f"\nWarning: Skipped: {folder / 'astronaut' / '0.jpg'} is not a picture" in out
    saved, encoder = np.load(tmp_path / "out.npz"), cmtmae_mm.load_encoder(mini_run)
    paths = sorted(folder.glob("*/*.jpg"))[1:]
    assert saved["paths"].tolist() == list(map(str, paths))
    tokens = encoder(
        encoder.normalise(torch.stack([centre_crop(p, (64, 64)) for p in paths]))
    ).detach()
    expected = {"mean": tokens[:, 1:].mean(1), "cls": tokens[:, 0], "patches": tokens[:, 1:]}
    np.testing.assert_allclose(saved["features"], expected[pool], atol=1e-4)


def test_show_draws_a_row_for_each_image(mini_run, photos, tmp_path, cmtmae):
    cmtmae("show", mini_run, *sorted(photos.glob("*/0.jpg")), "-o", tmp_path / "out.png")
    sheet, model = Image.open(tmp_path / "out.png"), load_pretraining_model(mini_run)
    assert sheet.size == (7 * 166 - 6, 26 + 2 * 166 - 6)
    for row, path in enumerate(sorted(photos.glob("*/0.jpg"))):
        crop = Image.fromarray(centre_crop(path, (64, 64)).permute(1, 2, 0).numpy())
        tiles = [
            sheet.crop((166 * i, 26 + 166 * row, 166 * i + 160, 186 + 166 * row)) for i in (0, 4)
        ]
        photo, masked = (np.asarray(tile, float) for tile in tiles)
        assert np.abs(photo - np.asarray(crop.resize((160, 160)), float)).mean() < 2
        assert (masked == photo).all(-1)[10::20, 10::20].sum() == model.masker.visible_count == 16


def test_the_demo_learns_and_reports(clip, tmp_path, cmtmae, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.cli.commands.DEMO_STEPS", 16)
    monkeypatch.setattr("cmtmae_mm.api.pretrain", partial(cmtmae_mm.pretrain, teacher=str(clip)))
    out = cmtmae("demo", "--work-dir", tmp_path)
    assert "14 images in" in out
    assert "--init" not in out
    losses = [row["loss"] for row in read_checkpoint(tmp_path).record.history if "loss" in row]
    assert len(losses) == 16
    assert losses[7] < 0.7 * losses[0]
    assert "stage 2, step 8 of 8" in (tmp_path / "report.html").read_text()
    assert_same_bits(read_encoder(tmp_path).state, keys.under("backbone.", final_state(tmp_path)))


def test_doctor(clip, cmtmae):
    out = cmtmae("doctor", "--teacher", clip)
    assert f"torch {torch.__version__.split('+')[0]}" in out
    assert f"ok      The teacher {clip}" in out
    assert "ok      A training step works: 4 blocks of width 192" in out
    assert "problem Teacher" in cmtmae("doctor", "--teacher", "no_such_model")


def test_mistakes_end_with_code_2_and_their_cause(mini_run, photos, clip, tmp_path, refused):
    pretrain = ["pretrain", photos, "--work-dir", tmp_path / "run", "--teacher", clip]
    photo, output = photos / "cat" / "0.jpg", ["-o", tmp_path / "out"]
    mistakes = {
        "no folder": ["pretrain", tmp_path / "absent", "--work-dir", tmp_path / "run"],
        "multiple of the patch size": [*pretrain, "--image-size", 50],
        "not a size": [*pretrain, "--image-size", "big"],
        "--epochs is 0": [*pretrain, "--epochs", 0],
        "invalid choice": [*pretrain, "--model", "huge"],
        "no_such_model": [*pretrain, "--teacher", "no_such_model"],
        "is not a large model": [*pretrain, "--init", mini_run, "--model", "large"],
        "0.jpg is": ["embed", photo, photos, *output],
        "not a pre-training checkpoint": ["show", mini_run / "encoder.safetensors", photo, *output],
        "absent.jpg": ["show", mini_run, tmp_path / "absent.jpg", *output],
        "no config": ["train", "absent.py"],
        "'ratoi'": [
            "train",
            mini_run / "stage1.py",
            "--work-dir",
            tmp_path,
            "--cfg-options",
            "model.masker.ratoi=1",
        ],
        "Maskr is not in": [
            "train",
            mini_run / "stage1.py",
            "--work-dir",
            tmp_path,
            "--cfg-options",
            "model.masker.type=Maskr",
        ],
        "no test set": ["test", mini_run / "stage1.py", photo],
    }
    for cause, arguments in mistakes.items():
        assert cause in refused(*arguments)
