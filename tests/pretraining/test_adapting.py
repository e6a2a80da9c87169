"""`cmtmae pretrain --init` with public weights, and the verdict."""

import html
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch.testing import assert_close

from cmtmae_mm import load_encoder
from cmtmae_mm.cli import main
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.pretraining import verdict
from cmtmae_mm.pretraining.hooks.adapt import fit_visible_head, transform_features
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.support import assert_same_bits, centre_crop, make_model, stop_at, train
from tests.weights import public_models as public


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    torch.manual_seed(0)
    return public.save_transformers(tmp_path_factory.mktemp("start"), "dinov2_with_registers")


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Classes of 20 and 10 images that nothing tells apart, so every encoder makes mistakes."""
    root, random = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for index in range(30):
        (folder := root / "<b>"[: 1 + (index < 10)]).mkdir(exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
            folder / f"{index}.png"
        )
    return root


def command(photos, start, noise, folder):
    options = [
        "--init",
        start,
        "--val",
        noise,
        "--epochs",
        4,
        "--batch-size",
        8,
        "--image-size",
        24,
    ]
    return ["pretrain", photos, "--work-dir", folder, *options]


@pytest.fixture(scope="module")
def adapted(photos, start, noise, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    assert main(list(map(str, command(photos, start, noise, folder)))) == 0
    return folder


def test_the_recipe_follows_the_start_unless_it_is_given(
    start, adapted, trained, clip, photos, tmp_path
):
    def planned(init, recipe=None, teacher=None):
        request = PretrainRequest(
            images=str(photos), recipe=recipe, teacher=teacher, init=init and str(init)
        )
        chosen = plan(request, tmp_path)
        generator = chosen.stages[1].model.target_generator
        return (
            chosen.recipe,
            generator.get("name", generator.get("pretrained")),
            "--init" in chosen.summary,
        )

    assert planned(start) == ("adapt", str(start), False)
    assert planned(adapted) == ("adapt", str(adapted), False)
    assert planned(start, teacher=str(clip)) == ("adapt", str(clip), False)
    assert planned(start, "paper") == ("paper", "facebook/dinov2-small", False)
    assert planned(trained) == ("fast", "facebook/dinov2-small", False)
    assert planned(None) == ("fast", "facebook/dinov2-small", True)


def test_the_adapted_encoder_keeps_its_architecture_and_is_standardised(adapted, start, photos):
    before, after = read_encoder(start), read_encoder(adapted)
    assert after.spec == before.spec.on_grid((3, 3))
    moved = [
        (after.state[n] - before.state[n]).abs().max()
        for n in ("reg_token", "layers.1.attn.qkv.weight")
    ]
    assert 0 < moved[0] < moved[1] < 1e-3
    encoder = load_encoder(adapted)
    pixels = torch.stack([centre_crop(path, (24, 24)) for path in photos.glob("*/*")])
    features = encoder(encoder.normalise(pixels))[:, 4:].mean(1).detach()
    assert features.mean(0).abs().max() < 1e-5
    assert_close(
        features.std(0), features.std(0).median().expand(features.shape[1]), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_other_public_models_adapt(photos, tmp_path, cmtmae, kind):
    folder = public.save_transformers(tmp_path / "start", kind)
    out = cmtmae(
        "pretrain", photos, "--work-dir", tmp_path / "run", "--init", folder, "--epochs", 2
    )
    first = float(out.partition("visible ")[2].partition(")")[0])
    assert first < 0.5  # a random head gives 2
    assert "Without labels" in out
    assert read_encoder(tmp_path / "run").spec == read_encoder(folder).spec


def test_adapting_resumes_bit_for_bit(adapted, tmp_path):
    options = {"work_dir": str(tmp_path), "default_hooks.monitor.report": None}
    with pytest.raises(Interrupted):
        train(load_config(adapted / "stage1.py", options), stop_at(2))
    train(load_config(adapted / "stage1.py", options))
    assert_same_bits(read_encoder(tmp_path).state, read_encoder(adapted / "stage1").state)


def test_the_fitted_head_is_the_least_squares_one_and_a_rescaling_keeps_the_loss(clip, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.pretraining.hooks.adapt.RIDGE", 1e-12)
    model = make_model(
        clip, head=dict(visible_weight=1), masker=dict(strategy="keep_top"), centre_teacher=False
    )
    batch = {"inputs": torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8)}
    fit_visible_head(model, iter([batch]))
    inputs = model.data_preprocessor(batch)["inputs"]
    masked = model.predict_masked(inputs)
    # At the minimum the gradient vanishes. With 4 visible patches all tokens weigh the same.
    (masked.predictions["visible"] - masked.targets["visible"]).square().mean().backward()
    assert model.neck.visible_pred.weight.grad.abs().max() < 1e-4
    before = model.loss(inputs)
    transform_features(model, torch.rand(32) + 0.5, torch.randn(32))
    assert_close(model.loss(inputs), before, atol=1e-4, rtol=0)


def leave_one_out(encoder, root):
    """With the better of the plain and the standardised features."""
    paths = sorted(root.glob("*/*"))
    pixels = torch.stack([centre_crop(path, encoder.spec.image_size) for path in paths])
    features = encoder(encoder.normalise(pixels))[:, 4:].mean(1).detach().double().numpy()
    labels = np.array([path.parent.name for path in paths])
    return max(percent_right(features, labels), percent_right(stats.zscore(features), labels))


def percent_right(features, labels):
    features, right = features / np.linalg.norm(features, axis=1, keepdims=True), 0
    for index, similarity in enumerate(features @ features.T):
        near = [other for other in np.argsort(-similarity) if other != index][:20]
        votes = {
            name: np.exp(similarity[near] / 0.07)[labels[near] == name].sum() for name in labels
        }
        right += max(votes, key=votes.get) == labels[index]
    return 100 * right / len(labels)


def test_the_verdict(adapted, photos, start, noise, cmtmae):
    figures = json.loads(cmtmae(*command(photos, start, noise, adapted), "--json"))
    result = leave_one_out(load_encoder(adapted), noise)
    assert figures == pytest.approx(
        {
            "majority": 200 / 3,
            "start": leave_one_out(load_encoder(start, 24), noise),
            "teacher": leave_one_out(load_encoder(start, 48), noise),
            "result": result,
            "error": math.sqrt(result * (100 - result) / 30),
        }
    )
    lines = json.loads((adapted / "verdict.json").read_text())["lines"]
    assert "\n".join(lines) in cmtmae(*command(photos, start, noise, adapted))
    assert f"</h1><pre>{html.escape(lines[0])}" in (adapted / "report.html").read_text()


def test_a_worse_result_is_called_so_and_the_best_encoder_named(
    adapted, start, photos, monkeypatch
):
    def broken(path, size=None):
        encoder = load_encoder(path, size)
        if path == adapted / "stage2":
            encoder.register_forward_hook(lambda _, __, tokens: torch.randn_like(tokens))
        return encoder

    monkeypatch.setattr(verdict, "load_encoder", broken)
    *_, sentence, best = verdict.judge(
        adapted, load_config(adapted / "stage1.py"), str(start), str(photos)
    ).lines
    assert "worse than the start" in sentence
    halfway = adapted / "stage1/encoder.safetensors"
    scores = {path: leave_one_out(load_encoder(path, 24), photos) for path in (start, halfway)}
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
    index = torch.arange(100)
    assert sentence in verdict.compare(index < gained, index >= 100 - lost)


def test_the_start_of_a_run_from_scratch_is_its_own_first_weights(mini_run, tmp_path):
    config = load_config(mini_run / "stage1.py", {"work_dir": str(tmp_path)})
    start = verdict._start(config, None, load_encoder(mini_run).spec)
    assert_same_bits(start.backbone.state_dict(), build_runner(config).model.backbone.state_dict())
