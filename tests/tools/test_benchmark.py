"""tools/benchmark.py. Nothing here asserts a speed."""

import io
import json
from contextlib import redirect_stdout
from functools import partial

import benchmark
import pytest
import torch
from bench import products, speed
from bench.plain import PlainStage2
from bench.quality import curves, minutes_to, speedup_over
from bench.setting import repeated
from bench.timing import Timing, time_in_turns
from torch.testing import assert_close

from cmtmae_mm.evaluation.health import gradient_shares
from tests.forks import Forked
from tests.support import ARCH, DECODER, make_model


@pytest.fixture
def report_of(monkeypatch):
    """Runs the command for one round with small matrices, and returns the JSON that it prints."""
    monkeypatch.setattr(products, "MATRIX_SIDE", 64)

    def printed(options):
        with redirect_stdout(io.StringIO()) as output:
            benchmark.main([*map(str, options), "--rounds", "1", "--json"])
        return output.getvalue()

    # The command ends all its process's children, so it gets a process of its own.
    return lambda *options: json.loads(Forked(partial(printed, options)).result())


def test_the_runners_first_measurement_is_not_counted(clip):
    def work(step_done):
        pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
        gradient_shares(make_model(clip, stage=2), {"inputs": pixels})
        repeated(lambda: torch.ones(8, 8) @ torch.ones(8, 8))(step_done)

    timings = Forked(partial(time_in_turns, {"runner": lambda: work}, 1, 1, None)).result()
    assert timings["runner"].flops == 2 * 8**3


def results_of(scores):
    return {run: dict(minutes=minutes, knn=knn) for run, (minutes, knn) in scores.items()}


def test_the_plain_implementation_gives_our_loss_and_gradients(clip, monkeypatch):
    ours = make_model(clip, stage=2, masker=dict(strategy="keep_top"), centre_teacher=False)
    plain = PlainStage2(f"local-dir:{clip}", dict(arch=ARCH, img_size=32, patch_size=8), DECODER)
    plain.student.load_state_dict(ours.backbone.state_dict())
    plain.momentum_encoder.load_state_dict(ours.momentum_encoder.encoder.state_dict())
    decoder = ours.neck.state_dict()
    for kind in ("weight", "bias"):
        heads = [decoder.pop(f"{head}_pred.{kind}") for head in ("teacher", "student")]
        decoder[f"decoder_pred.{kind}"] = torch.cat(heads)
    plain.decoder.load_state_dict(decoder)
    monkeypatch.setattr(
        torch, "multinomial", lambda scores, *_, **__: scores.argsort(descending=True)
    )

    pixels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    our_loss = sum(ours.loss(**ours.data_preprocessor({"inputs": pixels})).values())
    plain_loss = plain(pixels)
    assert_close(our_loss, plain_loss)
    (our_loss + plain_loss).backward()
    assert_close(
        [parameter.grad for parameter in ours.backbone.parameters()],
        [parameter.grad for parameter in plain.student.parameters()],
    )


def test_the_command_prints_json_and_writes_traces(report_of, tmp_path, monkeypatch):
    batch_size = 12
    monkeypatch.setattr(speed, "GROUPS", [speed.loader_group(batch_size)])
    report = report_of("--only", "stock_loader", "loader", "--profile", tmp_path)
    rows = report["contenders"]
    assert report["speedup"] == {
        "loader": rows["stock_loader"]["seconds"] / rows["loader"]["seconds"]
    }
    for row in rows.values():
        assert row["images_per_second"] * row["seconds"] == pytest.approx(batch_size)
    events = json.loads((tmp_path / "loader.json").read_text())["traceEvents"]
    resizes = [event for event in events if event["name"] == "aten::_upsample_bicubic2d_aa"]
    assert len(resizes) in (batch_size, 2 * batch_size)  # torch may nest one call


def idle(setting):
    return repeated(lambda: None)


def test_bf16_can_be_timed_alone(report_of, photos, monkeypatch):
    monkeypatch.setattr(speed, "GROUPS", [speed.Group({"bf16": idle}, images_a_step=1)])
    report = report_of("--only", "bf16", "--images", photos)
    assert report["matrix_gflops"] == max(report["library_gflops"].values())


def test_a_speed_up_is_the_median_of_the_rounds_ratios():
    ours = Timing([1.0, 4.0, 2.0], flops=0, peak_bytes=None)
    theirs = Timing([3.0, 4.0, 10.0], flops=0, peak_bytes=None)
    assert (ours.speedup_over(theirs), ours.median) == (3.0, 2.0)


def test_the_time_to_a_quality_lies_between_the_runs_around_it():
    scores = {"fast --epochs 4": (4, 70), "fast --epochs 2": (2, 60), "fast --seed 1": (3, 99)}
    points = curves(results_of(scores))
    assert points == {"fast": [(2, 60), (4, 70)], "fast --seed 1": [(3, 99)]}
    assert [minutes_to(knn, points["fast"]) for knn in (50, 65, 70, 71)] == [2, 3, 4, None]


def test_the_speed_up_is_taken_at_the_peers_best_run():
    scores = {"fast --epochs 4": (4, 70), "fast --epochs 2": (2, 60)}
    scores |= {"lightly --epochs 9 --lr 1": (45, 40), "lightly --epochs 6": (30, 65)}
    assert speedup_over("lightly", results_of(scores)) == 10
    assert speedup_over("released", results_of(scores)) is None


@pytest.mark.parametrize("compiled", [False, True])
def test_the_counts_are_those_of_the_tensors_shapes(compiled):
    counts = pytest.importorskip("bench.counts", reason="needs a recent torch")
    x, weight = torch.randn(100, 20), torch.randn(20, 30)

    def build():
        def step(x, weight):
            return (x @ weight).sin().cos()

        return repeated(partial(torch.compile(step) if compiled else step, x, weight))

    counted = counts.count_step(build)
    elementwise_kernels = 1 if compiled else 2
    assert counted["flops"] == 2 * 100 * 20 * 30
    assert counted["product_bytes"] == 4 * (2000 + 600 + 3000)
    assert counted["kernels"] == 1 + elementwise_kernels
    assert counted["other_bytes"] == elementwise_kernels * 2 * 4 * 3000
