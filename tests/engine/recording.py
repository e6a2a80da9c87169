"""Hooks that the distributed tests' processes import."""

import os
import signal
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook


@HOOKS.register_module()
class RecordingHook(Hook):
    """Saves each rank's state at the start and after every step, and counts all-reduces."""

    priority = "LOW"

    def before_train(self, runner):
        self.states, self.reductions = [], 0
        runner.model.register_comm_hook(None, self.reduce)
        self.after_train_iter(runner)

    def reduce(self, group, bucket):
        self.reductions += bucket.is_last()
        return allreduce_hook(group, bucket)

    def after_train_iter(self, runner, **kwargs):
        self.states.append({k: v.cpu().clone() for k, v in runner.bare_model.state_dict().items()})

    def after_train(self, runner):
        torch.save((self.states, self.reductions), Path(runner.work_dir, f"rank{runner.rank}.pt"))


@HOOKS.register_module()
class KillOnceHook(Hook):
    def before_train_iter(self, runner, **kwargs):
        mark = Path(runner.work_dir, "killed")
        if runner.rank == 1 and runner.iter == 4 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


@HOOKS.register_module()
class SmallCardHook(Hook):
    """Rank 1 has memory for one image."""

    def before_train(self, runner):
        def check(model, arguments, named):
            if runner.rank == 1 and len(named["inputs"]) > 1:
                raise torch.OutOfMemoryError("CUDA out of memory")

        runner.bare_model.register_forward_pre_hook(check, with_kwargs=True)
