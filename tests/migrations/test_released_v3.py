"""Files of format version 3 still open, whole.

`half_run` is a work folder of `pretrain` on four bands, stopped in a mirrored round of stage 2.
`encoder.safetensors` is what the same command gave without a stop, and `features.npy` what that
gave. `tiled.safetensors` is a segmenter with tiles, and `mask.png` its mask of `photo.png`.
"""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cmtmae_mm
from cmtmae_mm.weights.model_file import read_model
from tests.finetuning import labelled

RELEASED = Path(__file__).with_name("released") / "v3"


def test_the_encoder_and_the_finished_run_give_the_same_features(copy_of_release, capsys):
    root = copy_of_release("v3")
    start, images = root / "start.safetensors", root / "bands"
    options = dict(teacher=str(start), init=start, epochs=24, batch_size=4, precision="fp32")
    finished = cmtmae_mm.pretrain(images, root / "half_run", bands="all", **options)
    assert "Stage 2 step 3/6" not in capsys.readouterr().out
    for encoder in (RELEASED / "encoder.safetensors", finished):
        features = cmtmae_mm.embed(encoder, images)
        np.testing.assert_allclose(features, np.load(RELEASED / "features.npy"), atol=2e-4)


def test_the_tiled_model_gives_the_same_mask():
    pytest.importorskip("mmseg")
    mask = cmtmae_mm.load_model(RELEASED / "tiled.safetensors")(RELEASED / "photo.png").mask
    expected = np.asarray(Image.open(RELEASED / "mask.png"))
    assert (mask != expected).sum() <= 2 < expected.sum()  # a tie may round otherwise


def test_as_a_start_the_segmenter_gives_its_encoder_and_says_so(tmp_path, capsys):
    pytest.importorskip("mmseg")
    old = read_model(RELEASED / "tiled.safetensors")
    labels = labelled.as_masks(tmp_path / "set", labelled.scenes(4))
    cmtmae_mm.finetune("segment", old.source, labels, work_dir=tmp_path / "run", epochs=1)
    frozen = "backbone.patch_embed.projection.weight"
    assert read_model(tmp_path / "run").state[frozen].equal(old.state[frozen])
    assert "Head      new, since the start has an earlier release's neck" in capsys.readouterr().out
