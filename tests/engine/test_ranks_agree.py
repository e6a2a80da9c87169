"""Two nodes that differ, or lose each other, stop at once and say why."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from cmtmae_mm import UserError
from cmtmae_mm.engine import begun_run, pretrain_runner, rank_sync, runner, start, step_runner
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.weights import checkpoints
from tests.forks import on_two_nodes
from tests.support import Watch, run_config, stop_at, train

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its forks cannot use a GPU")
TWO = {"launcher": "pytorch", "train_dataloader.batch_size": 2}


def refusal(config):
    with pytest.raises(UserError) as error:
        train(config)
    return str(error.value)


def test_one_missing_image(clip, photos, tmp_path):
    fewer = shutil.copytree(photos, tmp_path / "fewer")
    (fewer / "cat/3.jpg").unlink()
    first, second = on_two_nodes(
        lambda rank: refusal(run_config(clip, (photos, fewer)[rank], tmp_path, 1, TWO))
    )
    assert first == second
    assert "their images: rank 0 has 16 files" in first
    assert "rank 1 has 15 files" in first


@pytest.mark.parametrize(
    ("fault", "difference"),
    [("unreadable", "rank 0 has 3, and rank 1 has 2"), ("unseen", "and rank 1 has none")],
)
def test_a_checkpoint_that_one_node_cannot_use(clip, photos, tmp_path, fault, difference):
    with pytest.raises(Interrupted):
        train(
            run_config(clip, photos, tmp_path, 1, {"default_hooks.checkpoint.steps": 2}), stop_at(3)
        )

    def node(rank):
        read = checkpoints.read_weights_file
        if rank and fault == "unseen":
            for module in (begun_run, pretrain_runner, runner, start, step_runner):
                module.checkpoints_in = lambda folder: []
        elif rank:
            checkpoints.read_weights_file = lambda path: read(
                path.with_suffix(".gone") if path.name == "step_3.pth" else path
            )
        return refusal(run_config(clip, photos, tmp_path, 1, TWO))

    assert all(difference in message for message in on_two_nodes(node))


def test_a_lost_rank_ends_in_a_message(clip, photos, tmp_path):
    def fail_on_rank_1(runner):
        if runner.rank == 1 and runner.iter == 2:
            raise ZeroDivisionError

    def node(rank):
        with pytest.raises((UserError, ZeroDivisionError)) as error:
            train(run_config(clip, photos, tmp_path, 1, TWO), Watch(fail_on_rank_1))
        return str(error.value)

    assert on_two_nodes(node)[0].startswith("Another rank stopped")


@pytest.mark.parametrize(
    ("seconds_a_step", "steps"), [(0.1, [1, 2, 6, 10, 11]), (2, [1, 2, 4, 6, 8, 10, 11])]
)
def test_ranks_talk_every_five_seconds_or_at_a_log_line(monkeypatch, seconds_a_step, steps):
    def gather(news):
        talked.append(step)
        return [news]

    talked = []
    monkeypatch.setattr(rank_sync, "time", SimpleNamespace(monotonic=lambda: step * seconds_a_step))
    sync = rank_sync.RankSync(SimpleNamespace(several=True, gather=gather), max_steps=4)
    for step in range(1, 12):
        sync.exchange(0, {}, last=step == 11)
    assert talked == steps
