import json
import os
import signal
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from cmtmae_mm import UserError
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.engine.launch import train as train_here
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.forks import Forked, on_two_nodes
from tests.gpu.small import NoWaits, losses, vit_b
from tests.simulated.card import CARD
from tests.support import assert_same_bits, final_state, free_port, stop_at, train
from tests.weights import public_models as public

pytestmark = pytest.mark.gpu
simulated = pytest.mark.gpu(only="simulated")
QUICK = {"auto_scale_lr.enable": False, "optim_wrapper.optimizer.lr": 3e-3}
LEARNS = QUICK | {"model.centre_teacher": False}  # in six steps, a decoder learns only the mean


@pytest.mark.parametrize("recipe", ["", "fast_"], ids=["paper", "fast"])
def test_both_stages_learn_and_never_wait(clip, photos, tmp_path, recipe):
    options = QUICK | {"train_cfg.store": dict(times_seen=2, steps=2)} if recipe else LEARNS
    for stage in (1, 2):
        runner = train(vit_b(clip, photos, tmp_path, stage, recipe, options), NoWaits())
        first, last = losses(runner)
        assert last < first
        assert all(value.is_cuda for value in runner.model.state_dict().values())
        assert runner.optim_wrapper.precision != "fp32"
    assert read_encoder(tmp_path / "stage2").state["cls_token"].dtype == torch.float32


def test_a_stopped_run_resumes(clip, photos, tmp_path):
    train(vit_b(clip, photos, tmp_path, 1, options=QUICK))
    whole, stopped = (
        vit_b(clip, photos, tmp_path, 2, options=QUICK | {"work_dir": str(tmp_path / name)})
        for name in ("whole", "stopped")
    )
    train(whole)
    with pytest.raises(Interrupted):
        train(stopped, stop_at(3))
    train(stopped)
    assert_close(
        final_state(tmp_path / "stopped"), final_state(tmp_path / "whole"), atol=1e-3, rtol=0
    )


@simulated
def test_a_killed_run_resumes_bit_for_bit(clip, photos, tmp_path, on_card):
    def run(name, hook=None):
        train(vit_b(clip, photos, tmp_path / name, options=saving), hook)

    saving = {"default_hooks.checkpoint.steps": 2, "train_dataloader.num_workers": 0}
    killed = Forked(on_card(run, "killed", stop_at(4, signal.SIGKILL))).process
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    assert [path.name for path in tmp_path.rglob("*.pth")] == ["step_2.pth"]
    for name in ("killed", "whole"):
        Forked(on_card(run, name)).result()
    assert_same_bits(final_state(tmp_path / "killed"), final_state(tmp_path / "whole"))


def test_adapting_with_a_report_and_a_verdict(photos, tmp_path, cmtmae):
    start = public.save_transformers(tmp_path / "start", "dinov2_with_registers")
    options = "--init", start, "--val", photos, "--epochs", 4, "--batch-size", 8, "--image-size", 24
    figures = json.loads(
        cmtmae("pretrain", photos, "--work-dir", tmp_path / "run", *options, "--json")
    )
    assert figures["result"] == 100  # the two classes are two photos
    cmtmae("show", tmp_path / "run", photos / "cat/0.jpg", "-o", tmp_path / "shown.png")
    assert "val_knn_standardised" in next((tmp_path / "run").rglob("scalars.json")).read_text()


@simulated
def test_a_card_without_bf16_scales_its_loss_in_fp16(clip, photos, tmp_path):
    CARD.capability = 7, 5
    for stage in (1, 2):
        runner = train(vit_b(clip, photos, tmp_path, stage, options=LEARNS))
        first, last = losses(runner)
        assert last < first
        assert runner.optim_wrapper.precision == "fp16"
        assert runner.optim_wrapper.scaler.is_enabled()


@simulated
def test_a_full_card_halves_the_micro_batch(clip, photos, tmp_path):
    def config(name, batch):
        split = {
            "train_dataloader.batch_size": batch,
            "optim_wrapper.accumulative_counts": 64 // batch,
        }
        return vit_b(clip, photos, tmp_path / name, options=split | {"train_cfg.max_epochs": 3})

    kept = train(config("split", 32))  # whose memory must not come free halfway
    CARD.memory = CARD.allocated + int(1.1 * CARD.peak)
    assert train(config("full", 64)).train_loop.micro_batches.size == 32
    assert_same_bits(kept.model.cpu().state_dict(), final_state(tmp_path / "full"))


@simulated
def test_on_two_ranks_the_fuller_card_decides_and_room_is_left(clip, photos, tmp_path, on_card):
    def run(name, memory=None):
        def node(rank):
            if memory and rank == 1:
                CARD.memory = memory
            options = {"launcher": "pytorch", "train_dataloader.batch_size": 64}
            runner = build_runner(vit_b(clip, photos, tmp_path / name, options=options))
            idle = []  # in torch's cache, when the ranks first train together

            def look(*_):
                if not idle:
                    idle.append(CARD.reserved - CARD.allocated)
                    torch.cuda.reset_peak_memory_stats()

            runner.model.register_forward_pre_hook(look)
            runner.train()
            weights = float(sum(p.detach().double().sum() for p in runner.model.parameters()))
            size = runner.train_loop.micro_batches.size
            return SimpleNamespace(size=size, weights=weights, idle=idle[0], peak=CARD.peak)

        return on_two_nodes(on_card(node))

    _, roomy = run("roomy", 2**26)
    assert roomy.size == 64
    first, second = run("tight", int(1.03 * roomy.peak))  # it would fit, with nothing for NCCL
    assert first.size == second.size == 32
    assert first.weights == second.weights
    assert all(node.idle < 0.1 * node.peak for node in (first, second))


@simulated
@pytest.mark.parametrize(("card", "cure"), [((7, 0), "whl/cu126`"), ((13, 0), "torchvision`")])
def test_a_card_without_kernels_is_refused_at_once(photos, tmp_path, refused, card, cure):
    CARD.capability = card
    for command in (["train", "cmtmae_vit-b_stage1.py"], ["pretrain", photos]):
        message = refused(*command, "--work-dir", tmp_path / command[0])
        assert f"no kernels for the Simulated card (compute capability {card[0]}.0)" in message
        assert cure in message
    assert not list(tmp_path.rglob("*.py"))


@simulated
def test_more_processes_than_cards_are_refused(clip, photos, tmp_path):
    os.environ.update(LOCAL_WORLD_SIZE="8", LOCAL_RANK="5")
    with pytest.raises(UserError, match=r"8 processes .* shows them 1 GPU\."):
        build_runner(vit_b(clip, photos, tmp_path, options={"launcher": "pytorch"}))


@simulated
def test_the_doctor_on_a_card(clip, photos, tmp_path, cmtmae, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.doctor.rehearsal.launch", train_here)  # which has the card
    vit_b(clip, photos, tmp_path, 2).dump(tmp_path / "config.py")
    with torch.compiler.set_stance("force_eager"):  # there is no Triton
        found = json.loads(cmtmae("doctor", "--train", tmp_path / "config.py", "--json"))
    assert all(found["checks"][name] for name in ("bf16", "resume"))
    assert 0 < found["peak_gib"] <= CARD.peak / 2**30


@simulated
def test_one_process_under_the_launcher_finds_its_size_before_ddp_reduces(clip, photos, tmp_path):
    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port()
    )

    def fail_late(layer, inputs, tokens):
        def check(gradient):
            if len(gradient) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")

        tokens.register_hook(check)

    runner = build_runner(vit_b(clip, photos, tmp_path, options={"launcher": "pytorch"}))
    runner.bare_model.neck.decoder_embed.register_forward_hook(fail_late)
    runner.train()
    assert (runner.iter, runner.train_loop.micro_batches.size) == (6, 2)
