from dataclasses import replace

import pytest
import torch
from PIL import Image

from cmtmae_mm import load_encoder
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.pretraining.verdict import HeldOut, judge

SQUARE = ["The result", "The start", "The teacher"]
WIDE = ["The result", "The result, whole images", "The start", "The start, whole images"]


@pytest.mark.parametrize(("width", "passes"), [(42, SQUARE), (54, [*WIDE, "The teacher"])])
def test_each_pass_is_named_and_square_photos_get_one_fit(
    mini_run, tmp_path, capsys, monkeypatch, width, passes
):
    monkeypatch.setattr("cmtmae_mm.runtime.console.FIRST_PAUSE", 0)
    for index in range(6):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (width, 40), (40 * index, 0, 0)).save(folder / f"{index}.png")
    judge(mini_run, load_config(mini_run / "stage1.py"), None, str(tmp_path))
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(" 0/6")[0] for line in lines if " 0/6" in line] == passes


@pytest.mark.parametrize(
    ("trained", "fastest", "scored"),
    [
        ("bf16", "bf16", torch.bfloat16),
        ("bf16", "fp32", torch.float32),
        ("fp32", "bf16", torch.float32),
    ],
)
def test_it_scores_in_the_runs_precision(mini_run, photos, monkeypatch, trained, fastest, scored):
    monkeypatch.setattr("cmtmae_mm.pretraining.verdict.auto_precision", lambda: fastest)
    encoder, seen = load_encoder(mini_run), set()
    encoder.backbone.layers[0].attn.qkv.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    HeldOut(gather(photos), encoder.spec, trained).by_fit(encoder, "The result")
    assert seen == {scored}


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is the CPU's limit")
def test_vit_b_in_fp32_is_scored_on_half_as_many_images(mini_run, tmp_path):
    files = ImageFiles(tmp_path, (f"{index % 2}/{index}.png" for index in range(2000)))
    mini = load_encoder(mini_run).spec
    base = replace(mini, width=768, depth=12, grid=(14, 14))
    assert [len(HeldOut(files, spec, "fp32").files) for spec in (mini, base)] == [1000, 500]


def test_a_val_without_class_folders_is_named_before_training(clip, photos, tmp_path, cmtmae):
    options = "--teacher", clip, "--epochs", 0.5, "--batch-size", 4, "--val", photos / "cat"
    out = cmtmae("pretrain", photos, "--work-dir", tmp_path, *options)
    assert "--val gives no k-NN" in out.partition("Stage 1")[0]
    assert "Give them as --val" not in out
