"""`finetune` trains in the precision that `auto` gives, and scores in fp32."""

import pytest
import torch

import cmtmae_mm
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.finetuning.hooks import FinetuneHook
from tests.finetuning import labelled
from tests.finetuning.tuning import SCOPES, WRITERS

# A layer of each model, and the type that it must give while it trains in bf16.
WATCHED = {
    "classify": {"head.fc": torch.bfloat16},
    "segment": {"decode_head.conv_seg": torch.bfloat16},
    "detect": {
        "neck.fpn_convs.2": torch.bfloat16,
        "roi_head.bbox_roi_extractor": torch.float32,  # which is the type of the boxes too
    },
}


@pytest.mark.parametrize("task", WRITERS)
def test_only_training_runs_in_bf16(encoder, tmp_path, monkeypatch, task):
    pytest.importorskip(SCOPES[task])
    monkeypatch.setattr("cmtmae_mm.engine.optim.wrapper.auto_precision", lambda: "bf16")
    begin, seen = FinetuneHook.before_train, set()

    def watch(hook, runner):
        for name in WATCHED[task]:
            runner.model.get_submodule(name).register_forward_hook(
                lambda layer, _, output, name=name: seen.add((name, layer.training, output.dtype))
            )
        begin(hook, runner)

    monkeypatch.setattr(FinetuneHook, "before_train", watch)
    train = WRITERS[task](tmp_path / "train", labelled.scenes(2))
    val = WRITERS[task](tmp_path / "val", labelled.scenes(2, seed=1))
    run = tmp_path / "run"
    cmtmae_mm.finetune(task, encoder, train, val, work_dir=run, epochs=1, image_size=28)
    trained = {(name, True, dtype) for name, dtype in WATCHED[task].items()}
    assert seen == trained | {(name, False, torch.float32) for name in WATCHED[task]}
    assert load_config(run / "config.py").optim_wrapper.precision == "auto"
