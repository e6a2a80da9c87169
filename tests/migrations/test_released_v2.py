"""Files of format version 2 still open, whole.

`half_run` is a work folder of `pretrain`, stopped within a window of stage 2, and `half_model` one
of `finetune`, stopped after its first epoch. `encoder.safetensors` and `model.safetensors` are what
the same commands gave without a stop, and `features.npy` and `predictions.csv` what those gave.
"""

import csv
import shutil

import numpy as np
import pytest

import cmtmae_mm


@pytest.fixture
def root(copy_of_release):
    return copy_of_release("v2")


def answers(file):
    rows = list(csv.DictReader(file.read_text().splitlines()))
    return {(row["path"], row["label"]): float(row["score"]) for row in rows}


def finish_half_model(root):
    options = dict(work_dir=root / "half_model", epochs=2, batch_size=4, image_size=32)
    start = root / "start.safetensors"
    return cmtmae_mm.finetune("classify", start, root / "photos", root / "val", **options)


def test_the_encoder_and_the_finished_run_give_the_same_features(root, capsys):
    start = root / "start.safetensors"
    options = dict(teacher=str(start), init=start, epochs=6, batch_size=4, precision="fp32")
    finished = cmtmae_mm.pretrain(root / "photos", root / "half_run", **options)
    assert "Stage 2 step 3/6" not in capsys.readouterr().out
    for encoder in (root / "encoder.safetensors", finished):
        features = cmtmae_mm.embed(encoder, root / "val")
        np.testing.assert_allclose(features, np.load(root / "features.npy"), atol=2e-4)


def test_the_model_and_the_finished_run_give_the_same_answers(root, capsys):
    finish_half_model(root)
    assert "Resuming" in capsys.readouterr().out
    for index, model in enumerate(("model.safetensors", "half_model")):
        table = cmtmae_mm.predict(root / model, root / "val", root / f"answers{index}")
        assert answers(table) == pytest.approx(answers(root / "predictions.csv"), abs=2e-4)


def test_a_run_whose_labels_now_read_otherwise_keeps_its_own(root, capsys):
    shutil.copy(root / "val/a/0.png", root / "photos/a/copy.png")
    shutil.copy(root / "val/a/0.png", root / "val/a/copy.png")
    assert finish_half_model(root)["per_class"]["a"]["images"] == 2
    assert "keeps its own copy" in capsys.readouterr().out
