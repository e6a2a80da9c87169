"""Downstream training draws anew in each epoch and on each rank, and resumes exactly."""

import random

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmpretrain.registry import TRANSFORMS

from tests.benchmarks.tiny_configs import class_folders, tiny_config
from tests.forks import on_two_nodes
from tests.support import assert_same_bits, final_state, train

EPOCHS, STEPS = 3, 6  # of two images, out of four
BY_ITERATION = {
    "train_dataloader.sampler.type": "InfiniteSampler",
    "default_hooks.checkpoint": dict(by_epoch=False, interval=2),
    "log_processor": dict(by_epoch=False),
}
LOOPS = {
    "epochs": {"train_cfg.max_epochs": EPOCHS},
    **{
        loop: {"train_cfg": dict(_delete_=True, type=loop, max_iters=STEPS), **BY_ITERATION}
        for loop in ("QuickResumeLoop", "IterBasedTrainLoop")
    },
}


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()


@TRANSFORMS.register_module(force=True)
class NoteDraws:
    def __call__(self, results):
        results["data_samples"].set_metainfo({"draws": draws()})
        return results


class Draws(Hook):
    """Keeps what each step's pipeline drew, and what its model would have drawn first."""

    def __init__(self):
        self.steps = []

    def before_train_iter(self, runner, batch_idx, data_batch):
        loaded = [value for sample in data_batch["data_samples"] for value in sample.draws]
        self.steps.append([*loaded, *draws()])


@pytest.fixture
def configure(tmp_path):
    """Fine-tuning, which has mixup and drop path."""
    data = class_folders(tmp_path / "data", ["dark", "light"])

    def build(name, options):
        config = tiny_config("finetune", data, tmp_path, options)
        config.train_dataloader.dataset.pipeline.append(dict(type="NoteDraws"))
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
        config.work_dir = str(tmp_path / name)
        return config

    return build


def drawn_by(config):
    hook = Draws()
    loader = train(config, hook).train_dataloader
    if loader.persistent_workers:  # left to the garbage collector, each takes seconds to end
        loader._iterator._shutdown_workers()
    return hook.steps


@pytest.mark.parametrize("loop", LOOPS)
def test_no_draw_repeats_and_neither_workers_nor_resuming_change_one(configure, loop, tmp_path):
    whole = drawn_by(
        configure("whole", LOOPS[loop] | {"default_hooks.checkpoint.max_keep_ckpts": 3})
    )
    assert len(set(np.ravel(whole))) == STEPS * 9

    workers = {"train_dataloader": dict(num_workers=2, persistent_workers=loop != "epochs")}
    assert drawn_by(configure("workers", LOOPS[loop] | workers)) == whole

    early = tmp_path / "whole" / ("epoch_1.pth" if loop == "epochs" else "iter_2.pth")
    workers = {"train_dataloader": dict(num_workers=1, persistent_workers=True)}
    resumed = configure("resumed", LOOPS[loop] | workers | dict(resume=True, load_from=str(early)))
    resumed.randomness.seed = None  # as in a stock config
    assert drawn_by(resumed) == whole[2:]
    assert_same_bits(final_state(tmp_path / "resumed"), final_state(tmp_path / "whole"))


def test_ranks_draw_differently(configure, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = configure("ranks", {"launcher": "pytorch", "train_cfg.max_epochs": 2})
    first, second = on_two_nodes(lambda rank: drawn_by(config))
    assert len(set(np.ravel([first, second]))) == 2 * 2 * 9
