"""An encoder says how it was made, and an export has a card that says so too."""

import re

import mmpretrain
import pytest

import cmtmae_mm
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.origin import LOCAL, shareable
from tests.finetuning.tuning import SCOPES, TRAIN, WRITERS, save_timm
from tests.support import assert_same_bits, run_config, stop_at, train


def stage(number, steps, **changes):
    shared = dict(recipe="paper", start=None, teachers=[LOCAL], images=16)
    return shared | dict(stage=number, steps=steps, version=cmtmae_mm.__version__) | changes


def test_both_stages_are_recorded_without_a_path(mini_run, clip):
    assert read_encoder(mini_run).spec.origin == (stage(1, 2), stage(2, 2))
    assert str(clip.parent).encode() not in (mini_run / "encoder.safetensors").read_bytes()


def test_a_resumed_run_is_one_entry_after_those_of_its_start(clip, photos, trained, tmp_path):
    start = dict(type="Pretrained", checkpoint=str(trained / "stage1"))
    config = run_config(clip, photos, tmp_path, options={"model.backbone.init_cfg": start})
    with pytest.raises(Interrupted):
        train(config, stop_at(3))
    assert read_encoder(tmp_path / "stage1").spec.origin == (stage(1, 8), stage(1, 3))
    train(config)
    assert read_encoder(tmp_path / "stage1").spec.origin == (stage(1, 8), stage(1, 8))


def test_only_public_names_are_shared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/first").mkdir(parents=True)
    for name in ("facebook/dinov2-small", "ViT-B-16:openai", "vit_small_patch16_224.dino"):
        assert shareable(name) == name
    for name in ("runs/first", "/gone/x", "ViT-B-16:runs", "~/x", "https://example.org/x?key=1"):
        assert shareable(name) == LOCAL


@pytest.mark.parametrize("to", ["timm", "transformers"])
def test_the_card_has_the_record_and_code_that_loads_the_export(
    mini_run, tmp_path, monkeypatch, to
):
    pytest.importorskip(to)
    cmtmae_mm.export(mini_run, to, tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert f"| paper | 1 | random weights | {LOCAL} | 2 | 16 | {cmtmae_mm.__version__} |" in card
    assert f"whose terms apply: {LOCAL}." in card
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(re.search(r"(?s)```python\n(.*?)```", card)[1], variables)
    token = read_encoder(mini_run).state["cls_token"]
    assert any(parameter.equal(token) for parameter in variables["model"].parameters())


@pytest.mark.parametrize(
    ("architecture", "task"),
    [("test_resnet", "classify"), ("test_vit", "classify"), ("test_vit", "segment")],
)
def test_a_fine_tuned_models_card_names_its_start(tmp_path, monkeypatch, architecture, task):
    pytest.importorskip(SCOPES[task])
    start = tmp_path / "start"
    start.mkdir()
    save_timm(start, architecture)
    for module in ("starts", "public.to_encoder"):
        monkeypatch.setattr(f"cmtmae_mm.weights.{module}.shareable", {str(start): "org/start"}.get)

    photos, run = WRITERS[task](tmp_path / "photos", TRAIN), tmp_path / "run"
    cmtmae_mm.finetune(task, start, photos, epochs=1, image_size=32, work_dir=run)
    cmtmae_mm.export(run, "timm", tmp_path / "export", encoder_only=task == "segment")
    assert "whose terms apply: org/start." in (tmp_path / "export/README.md").read_text()


def test_get_model_takes_a_work_folder(mini_run):
    model = mmpretrain.get_model("cmtmae_vit-mini", pretrained=str(mini_run))
    assert_same_bits(model.backbone.state_dict(), read_encoder(mini_run).state)
