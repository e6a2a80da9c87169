"""DAVIS: the propagation, the scores and the two commands."""

import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import normalize

from cmtmae_mm.evaluation.davis import comparison, propagation
from cmtmae_mm.evaluation.davis.propagation import propagate
from cmtmae_mm.evaluation.davis.scores import score_results
from cmtmae_mm.viz.masks import PALETTE, palette_image
from cmtmae_mm.weights.encoder_file import read_encoder, write_encoder
from tests.evaluation.dense import propagate_densely
from tests.support import shared


@settings(max_examples=12)
@given(st.integers(1, 30), st.integers(1, 30), st.integers(2, 11))
def test_propagation_equals_the_dense_one(rows, columns, frames):
    features = normalize(torch.randn(frames, rows, columns, 8, dtype=torch.float64), dim=-1)
    labels = torch.rand(rows, columns, 3, dtype=torch.float64)
    torch.testing.assert_close(
        list(propagate(features, labels)), list(propagate_densely(features, labels))
    )


def test_propagation_holds_no_old_frames():
    alive = weakref.WeakSet()

    def frames():
        for _ in range(40):
            frame = torch.rand(3, 3, 4)
            alive.add(frame)
            yield frame

    assert max(len(alive) for _ in propagate(frames(), torch.rand(3, 3, 2))) <= 2


def test_working_sizes():
    assert propagation.working_size((480, 854), 16) == (480, 832)
    assert propagation.working_size((432, 240), 16) == (832, 480)


def test_scores_equal_the_official_evaluators(cmtmae):
    scores = json.loads(cmtmae("davis-score", shared("davis-results"), shared("DAVIS"), "--json"))
    expected = json.loads((shared("davis-results") / "expected.json").read_text())
    objects = expected.pop("objects")
    assert scores.pop("objects") == {
        name: pytest.approx(pair, abs=1e-5) for name, pair in objects.items()
    }
    assert scores == pytest.approx(expected, abs=1e-5)


def test_the_void_label_is_background(davis, tmp_path):
    annotations = sorted((shared("DAVIS") / "Annotations/480p/tennis").iterdir())
    masks = (np.array(Image.open(path)) for path in annotations)
    truth = next(mask for mask in masks if 255 in mask)
    (tmp_path / "squares").mkdir()
    for path in (davis / "Annotations/480p/squares").iterdir():
        palette_image(truth).save(path)
        palette_image(np.where(truth == 255, 0, truth)).save(tmp_path / "squares" / path.name)
    scores = score_results(tmp_path, davis)
    assert (scores["J&F"], len(scores["objects"])) == (1, truth[truth < 255].max())
    assert PALETTE[:30] == Image.open(annotations[0]).getpalette()[:30]


def test_the_command_follows_moving_objects(davis, mini_run, tmp_path, cmtmae, monkeypatch):
    monkeypatch.setattr(propagation, "SHORT_SIDE", 96)
    scores = json.loads(cmtmae("davis", mini_run, davis, "-o", tmp_path / "out", "--json"))
    assert scores["J"] > 0.7  # copying the first mask gives 0.11
    mask = Image.open(tmp_path / "out/squares/00004.png")
    assert (mask.mode, mask.size) == ("P", (128, 96))
    assert Image.open(tmp_path / "out/squares.gif").n_frames == 5
    assert f"{scores['J&F']:.3f}" in cmtmae("davis-score", tmp_path / "out", davis)


def test_bad_input_is_named(davis, mini_run, tmp_path, refused):
    results = shutil.copytree(davis / "Annotations/480p", tmp_path / "results")
    frame = results / "squares" / "00002.png"
    assert "ImageSets/2017/val.txt" in refused("davis-score", results, tmp_path)
    assert "train.txt" in refused("davis-score", results, davis, "--split", "train")
    assert "holds the annotations" in refused(
        "davis", mini_run, davis, "-o", davis / "Annotations/480p"
    )
    for spoil, cause in (
        (lambda: palette_image(np.full((96, 128), 3)).save(frame), "has object 3"),
        (lambda: palette_image(np.ones((48, 64))).save(frame), "is 64x48"),
        (lambda: Image.new("RGB", (128, 96)).save(frame), "is a colour image"),
        (lambda: frame.write_bytes(b"junk"), "cannot be read"),
        (frame.unlink, "cannot be read"),
    ):
        spoil()
        assert f"00002.png {cause}" in refused("davis-score", results, davis)
    (davis / "JPEGImages/480p/squares/00003.jpg").unlink()
    assert "00003.jpg is missing" in refused("davis", mini_run, davis, "-o", tmp_path / "out")


def test_compare_draws_frames_truth_and_each_encoders_masks(
    trained, davis, tmp_path, cmtmae, refused, monkeypatch
):
    monkeypatch.setattr(propagation, "SHORT_SIDE", 96)
    monkeypatch.setattr(comparison, "FRAME_WIDTH", 128)  # the frames' own
    encoder = trained / "stage2"
    other = tmp_path / "blind.safetensors"
    out = tmp_path / "out"
    blind = read_encoder(encoder)
    blind.state["patch_embed.projection.weight"].zero_()
    write_encoder(other, blind)

    refused("davis", encoder, davis, "-o", out, "--compare", tmp_path / "none.pth")
    assert not out.exists()
    both = json.loads(cmtmae("davis", encoder, davis, "-o", out, "--compare", other, "--json"))
    alone = json.loads(cmtmae("davis", other, davis, "-o", tmp_path / "alone", "--json"))
    assert both["compare"] == alone
    assert both["J&F"] != alone["J&F"]

    sheet = np.array(Image.open(out / "compare/squares.png"))
    frame, *overlays = (sheet[top : top + 96, -128:] for top in (24, 144, 264, 384))  # last column
    assert np.array_equal(frame, Image.open(davis / "JPEGImages/480p/squares/00004.jpg"))
    is_grey = np.ptp(frame, axis=-1) < 30
    mask_folders = davis / "Annotations/480p", out, tmp_path / "alone"
    for overlay, folder in zip(overlays, mask_folders, strict=True):
        mask = np.array(Image.open(folder / "squares/00004.png"))
        is_tinted = (overlay != frame).any(-1)
        assert np.array_equal(is_tinted[is_grey], mask[is_grey] > 0)
