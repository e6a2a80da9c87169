"""Files of format version 3 still open, whole.

`half_run` is a work folder of `pretrain` on four bands, stopped in a mirrored round of stage 2.
`encoder.safetensors` is what the same command gave without a stop, and `features.npy` what that
gave. `tiled.safetensors` is a segmenter with tiles, and `mask.png` its mask of `photo.png`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cmtmae_mm
from cmtmae_mm.weights.model_file import read_model
from tests.finetuning import labelled

RELEASED = Path(__file__).with_name("released") / "v3"
WRITTEN_IN = "/tmp/v3"


def test_the_encoder_and_the_finished_run_give_the_same_features(tmp_path, capsys):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("half_run/**/*"):
        if file.suffix in (".py", ".json"):
            file.write_text(file.read_text().replace(WRITTEN_IN, str(tmp_path)))
    start, images = tmp_path / "start.safetensors", tmp_path / "bands"
    options = dict(teacher=str(start), init=start, epochs=24, batch_size=4, precision="fp32")
    finished = cmtmae_mm.pretrain(images, tmp_path / "half_run", bands="all", **options)
    assert "Stage 2 step 3/6" not in capsys.readouterr().out
    for encoder in (RELEASED / "encoder.safetensors", finished):
        found = cmtmae_mm.embed(encoder, images)
        np.testing.assert_allclose(found, np.load(RELEASED / "features.npy"), atol=2e-4)


def test_the_tiled_model_gives_the_same_mask():
    pytest.importorskip("mmseg")
    found = cmtmae_mm.load_model(RELEASED / "tiled.safetensors")(RELEASED / "photo.png").mask
    expected = np.asarray(Image.open(RELEASED / "mask.png"))
    assert (found != expected).sum() <= 2 < expected.sum()  # a tie may round otherwise


def test_as_a_start_the_segmenter_gives_its_encoder_and_says_so(tmp_path, capsys):
    pytest.importorskip("mmseg")
    old = read_model(RELEASED / "tiled.safetensors")
    labels = labelled.as_masks(tmp_path / "set", labelled.scenes(4))
    cmtmae_mm.finetune("segment", old.source, labels, work_dir=tmp_path / "run", epochs=1)
    new, name = read_model(tmp_path / "run"), "backbone.patch_embed.projection.weight"
    assert new.state[name].equal(old.state[name])
    assert "Head      new, since the start has an earlier release's neck" in capsys.readouterr().out
