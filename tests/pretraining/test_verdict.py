"""The verdict on a run, and the k-NN scores that it rests on."""

import html
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import cmtmae_mm
from cmtmae_mm import load_encoder
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.pretraining import verdict
from cmtmae_mm.pretraining.held_out import HeldOut
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.support import assert_same_bits, centre_crop


def leave_one_out(encoder, root):
    """Returns k-NN's top-1, with the better of the plain and the standardised features."""
    paths = sorted(root.glob("*/*"))
    pixels = torch.stack([centre_crop(path, encoder.spec.image_size) for path in paths])
    features = encoder(encoder.normalise(pixels))[:, 4:].mean(1).detach().double().numpy()
    labels = np.array([path.parent.name for path in paths])
    return max(percent_right(features, labels), percent_right(stats.zscore(features), labels))


def percent_right(features, labels):
    directions = features / np.linalg.norm(features, axis=1, keepdims=True)
    right = 0
    for index, similarity in enumerate(directions @ directions.T):
        nearest = [other for other in np.argsort(-similarity) if other != index][:20]
        weights = np.exp(similarity[nearest] / 0.07)
        votes = {label: weights[labels[nearest] == label].sum() for label in labels}
        right += max(votes, key=votes.get) == labels[index]
    return 100 * right / len(labels)


def test_the_figures_are_right_and_are_printed_and_reported(
    adapted, adapt_command, public_start, noise, cmtmae
):
    result = leave_one_out(load_encoder(adapted), noise)
    assert json.loads(cmtmae(*adapt_command, "--json")) == pytest.approx(
        {
            "majority": 200 / 3,
            "start": leave_one_out(load_encoder(public_start, 24), noise),
            "teacher": leave_one_out(load_encoder(public_start, 48), noise),
            "result": result,
            "error": math.sqrt(result * (100 - result) / 30),
        }
    )
    lines = json.loads((adapted / "verdict.json").read_text())["lines"]
    assert "\n".join(lines) in cmtmae(*adapt_command)
    assert f"</h1><pre>{html.escape(lines[0])}" in (adapted / "report.html").read_text()


def test_a_worse_result_is_called_so_and_the_best_encoder_named(
    adapted, public_start, photos, monkeypatch
):
    def load_with_a_spoilt_result(path):
        encoder = load_encoder(path)
        if path == adapted / "stage2":
            encoder.register_forward_hook(lambda module, inputs, tokens: torch.randn_like(tokens))
        return encoder

    monkeypatch.setattr(verdict, "load_encoder", load_with_a_spoilt_result)
    stage1 = load_config(adapted / "stage1.py")
    *_, change, best = verdict.judge(adapted, stage1, str(public_start), str(photos)).lines
    assert "worse than the start" in change
    others = public_start, adapted / "stage1/encoder.safetensors"
    scores = {path: leave_one_out(load_encoder(path, 24), photos) for path in others}
    winner = max(scores, key=scores.get)
    assert best == f"The best saved encoder is {winner}, with {scores[winner]:.1f}%."


@pytest.mark.parametrize(
    ("gained", "lost", "sentence"),
    [
        (30, 10, "is better than the start, by 20.0 points"),
        (10, 30, "is worse than the start, by 20.0 points"),
        (22, 18, "is 4.0 points better than the start, which chance could explain"),
        (5, 5, "no better and no worse"),
    ],
)
def test_the_sentence_follows_the_paired_test(gained, lost, sentence):
    image = torch.arange(100)
    assert sentence in verdict.describe_change(result=image < gained, start=image >= 100 - lost)


def test_the_start_of_a_run_from_scratch_is_its_own_first_weights(mini_run, tmp_path):
    config = load_config(mini_run / "stage1.py", {"work_dir": str(tmp_path)})
    start = verdict._start_encoder(config, None, load_encoder(mini_run).spec)
    assert_same_bits(start.backbone.state_dict(), build_runner(config).model.backbone.state_dict())


@pytest.mark.parametrize(
    ("width", "passes"),
    [
        (42, ["The result", "The start"]),
        (54, ["The result", "The result, whole images", "The start", "The start, whole images"]),
    ],
)
def test_each_pass_is_named_and_square_photos_get_one_fit(
    mini_run, tmp_path, capsys, monkeypatch, width, passes
):
    monkeypatch.setattr("cmtmae_mm.runtime.console.FIRST_PAUSE", 0)
    for index, label in enumerate("ababab"):
        (tmp_path / label).mkdir(exist_ok=True)
        Image.new("RGB", (width, 40), (40 * index, 0, 0)).save(tmp_path / label / f"{index}.png")
    verdict.judge(mini_run, load_config(mini_run / "stage1.py"), None, str(tmp_path))
    lines = capsys.readouterr().err.splitlines()
    named = [line.partition(" 0/6")[0] for line in lines if " 0/6" in line]
    assert named == [*passes, "The teacher"]


@pytest.mark.parametrize(
    ("trained_in", "fastest", "scored_in"),
    [
        ("bf16", "bf16", torch.bfloat16),
        ("bf16", "fp32", torch.float32),
        ("fp32", "bf16", torch.float32),
    ],
)
def test_it_scores_in_the_runs_precision(
    adapted, photos, monkeypatch, trained_in, fastest, scored_in
):
    monkeypatch.setattr("cmtmae_mm.pretraining.held_out.auto_precision", lambda: fastest)
    encoder, dtypes = load_encoder(adapted), set()
    layer = encoder.backbone.layers[0].attn.qkv
    layer.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    HeldOut(gather(photos), encoder.spec, trained_in).score_fits(encoder, "The result")
    assert dtypes == {scored_in}


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is the CPU's limit")
def test_vit_b_in_fp32_is_scored_on_half_as_many_images(mini_run, tmp_path):
    files = ImageFiles(tmp_path, (f"{index % 2}/{index}.png" for index in range(2000)))
    mini = load_encoder(mini_run).spec
    base = replace(mini, width=768, depth=12, grid=(14, 14))
    assert len(HeldOut(files, mini, "fp32").files) == 1000
    assert len(HeldOut(files, base, "fp32").files) == 500


def test_a_val_without_class_folders_is_named_before_training(
    public_start, photos, tmp_path, cmtmae
):
    options = ["--init", public_start, "--epochs", 0.5, "--batch-size", 4, "--val", photos / "cat"]
    out = cmtmae("pretrain", photos, "--work-dir", tmp_path, *options)
    assert "--val gives no k-NN" in out.partition("Stage 1")[0]
    assert "Give them as --val" not in out


def test_the_encoder_records_the_whole_image_if_that_scores_better(clip, tmp_path):
    """The classes differ only at the sides, which the centre crop leaves out."""
    images, run = tmp_path / "images", tmp_path / "run"
    for name, colour in (("red", (255, 0, 0)), ("blue", (0, 0, 255))):
        (images / name).mkdir(parents=True)
        for index in range(4):
            pixels = np.full((32, 60, 3), colour, np.uint8)
            pixels[:, 14:46] = 120 + index
            Image.fromarray(pixels).save(images / name / f"{index}.png")
    options = dict(teacher=str(clip), model="mini", epochs=2, batch_size=8, image_size=16)
    encoder = cmtmae_mm.pretrain(images, run, val=images, **options)

    saved = json.loads((run / "verdict.json").read_text())
    assert (saved["fit"], saved["result"]) == ("whole", 100)
    assert read_encoder(encoder).spec.reading.fit == "whole"
    by_default = cmtmae_mm.embed(run, pixels)
    assert np.array_equal(by_default, cmtmae_mm.embed(run, pixels, fit="whole"))
    assert not np.allclose(by_default, cmtmae_mm.embed(run, pixels, fit="crop"))
