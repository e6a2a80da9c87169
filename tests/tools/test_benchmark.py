import json
import sys
from functools import partial

import pytest
import torch
from bench import loaders
from bench.plain import PlainStage2
from bench.quality import curves, minutes_to, speedup_over
from bench.setting import repeated
from bench.timing import Result
from torch.testing import assert_close

from tests.support import ARCH, DECODER, ROOT, make_model, run


def test_the_plain_implementation_gives_our_loss_and_gradients(clip, monkeypatch):
    ours = make_model(clip, stage=2, masker=dict(strategy="keep_top"), centre_teacher=False)
    plain = PlainStage2(f"local-dir:{clip}", dict(arch=ARCH, img_size=32, patch_size=8), DECODER)
    plain.student.load_state_dict(ours.backbone.state_dict())
    plain.average.load_state_dict(ours.momentum_encoder.encoder.state_dict())
    decoder = ours.neck.state_dict()
    for kind in ("weight", "bias"):
        heads = [decoder.pop(f"{head}_pred.{kind}") for head in ("teacher", "student")]
        decoder[f"decoder_pred.{kind}"] = torch.cat(heads)
    plain.decoder.load_state_dict(decoder)
    monkeypatch.setattr(
        torch, "multinomial", lambda scores, *_, **__: scores.argsort(descending=True)
    )

    pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    losses = sum(ours.loss(**ours.data_preprocessor({"inputs": pixels})).values()), plain(pixels)
    assert_close(*losses)
    sum(losses).backward()
    assert_close(*([p.grad for p in vit.parameters()] for vit in (ours.backbone, plain.student)))


def test_the_command_prints_json_and_writes_traces(tmp_path):
    options = ["--only", "stock_loader", "loader", "--rounds", 1, "--json", "--profile", tmp_path]
    report = json.loads(run(sys.executable, ROOT / "tools/benchmark.py", *options))
    rows = report["contenders"]
    assert report["speedup"] == {
        "loader": rows["stock_loader"]["seconds"] / rows["loader"]["seconds"]
    }
    for row in rows.values():
        assert row["images_per_second"] * row["seconds"] == pytest.approx(loaders.BATCH_SIZE)
    events = json.loads((tmp_path / "loader.json").read_text())["traceEvents"]
    resizes = [event for event in events if event["name"] == "aten::_upsample_bicubic2d_aa"]
    assert len(resizes) in (loaders.BATCH_SIZE, 2 * loaders.BATCH_SIZE)  # torch may nest one call


def test_a_speed_up_is_the_median_of_the_rounds_ratios():
    ours, theirs = Result([1.0, 4.0, 2.0], 0, None), Result([3.0, 4.0, 10.0], 0, None)
    assert (ours.speedup_over(theirs), ours.median) == (3.0, 2.0)


def test_the_time_to_a_quality_lies_between_the_runs_around_it():
    scores = {"fast --epochs 4": (4, 70), "fast --epochs 2": (2, 60), "fast --seed 1": (3, 99)}
    found = curves({run: dict(minutes=m, knn=knn) for run, (m, knn) in scores.items()})
    assert found == {"fast": [(2, 60), (4, 70)], "fast --seed 1": [(3, 99)]}
    assert [minutes_to(knn, found["fast"]) for knn in (50, 65, 70, 71)] == [2, 3, 4, None]


def test_the_speed_up_is_taken_at_the_peers_best_run():
    scores = {"fast --epochs 4": (4, 70), "fast --epochs 2": (2, 60)}
    scores |= {"lightly --epochs 9 --lr 1": (45, 40), "lightly --epochs 6": (30, 65)}
    runs = {run: dict(minutes=m, knn=knn) for run, (m, knn) in scores.items()}
    assert (speedup_over("lightly", runs), speedup_over("released", runs)) == (10, None)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_counts_are_those_of_the_tensors_shapes(compiled):
    counts = pytest.importorskip("bench.counts", reason="needs a recent torch")
    x, weight = torch.randn(100, 20), torch.randn(20, 30)

    def build():
        def step(x, weight):
            return (x @ weight).sin().cos()

        return repeated(partial(torch.compile(step) if compiled else step, x, weight))

    found, passes = counts.count_step(build), 1 if compiled else 2
    assert (found["flops"], found["product_bytes"]) == (2 * 100 * 20 * 30, 4 * (2000 + 600 + 3000))
    assert (found["kernels"], found["other_bytes"]) == (1 + passes, passes * 2 * 4 * 3000)
