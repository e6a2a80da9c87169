"""Files of format version 4 still open, whole.

`half_run` is a work folder of `pretrain`, stopped in stage 2, and `half_model` one of a segmenter,
stopped after epoch 42. `encoder.safetensors` and `segmenter.safetensors` are what the same commands
gave without a stop. `features.npy`, `mask.png` and `surest_box.json` are the files' results.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

import cmtmae_mm
from cmtmae_mm.weights.model_file import read_model

RELEASED = Path(__file__).with_name("released") / "v4"
PHOTO = RELEASED / "val/images/v.png"


def test_the_encoder_and_the_finished_run_give_the_same_features(copy_of_release, capsys):
    root = copy_of_release("v4")
    start, images = root / "start.safetensors", root / "set/images"
    options = dict(teacher=str(start), init=start, epochs=48, batch_size=4, precision="fp32")
    finished = cmtmae_mm.pretrain(images, root / "half_run", recipe="fast", **options)
    assert "Stage 2 step 3/6" not in capsys.readouterr().out
    for encoder in (RELEASED / "encoder.safetensors", finished):
        features = cmtmae_mm.embed(encoder, images)
        np.testing.assert_allclose(features, np.load(RELEASED / "features.npy"), atol=2e-4)


def test_the_segmenter_gives_the_same_mask_and_its_run_the_same_weights(copy_of_release, capsys):
    pytest.importorskip("mmseg")
    mask = cmtmae_mm.load_model(RELEASED / "segmenter.safetensors")(PHOTO).mask
    expected = np.asarray(Image.open(RELEASED / "mask.png"))
    assert (mask != expected).sum() <= 2 < expected.sum()  # a tie may round otherwise

    root = copy_of_release("v4")
    options = dict(work_dir=root / "half_model", epochs=48, image_size=64)
    cmtmae_mm.finetune("segment", root / "start.safetensors", root / "set", root / "val", **options)
    assert "Epoch 42/48" not in capsys.readouterr().out
    unbroken = read_model(RELEASED / "segmenter.safetensors").state
    assert_close(dict(read_model(root / "half_model").state), dict(unbroken), atol=2e-4, rtol=0)


def test_the_detector_gives_the_same_box():
    pytest.importorskip("mmdet")
    found = cmtmae_mm.load_model(RELEASED / "detector.safetensors")(PHOTO)
    expected = json.loads((RELEASED / "surest_box.json").read_text())
    assert found.labels[0] == expected["label"]
    assert found.scores[0] == pytest.approx(expected["score"], abs=2e-4)
    assert found.boxes[0] == pytest.approx(expected["box"], abs=0.02)
