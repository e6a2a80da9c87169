"""What the pre-training loop needs of its runner: the other ranks, and saving after any step."""

import math
from pathlib import Path
from typing import Any

import torch

from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.runtime.ranks import Ranks
from cmtmae_mm.weights.checkpoints import checkpoints_in, is_found_in


class StepRunner(StrictRunner):
    """Saves after any step that it is asked to, only once, and never weights that have diverged."""

    bare_model: CMTMAE
    _saved_step: int | None = None  # the last one that the work folder can resume from

    def setup_env(self, env_cfg: dict) -> None:
        super().setup_env(env_cfg)
        self.ranks = Ranks()

    def load_or_resume(self) -> None:
        super().load_or_resume()
        if checkpoints_in(Path(self.work_dir)):
            self._saved_step = self.iter

    def save_step(self, step: int) -> None:
        """Writes the state after `step` optimiser steps, unless a hook has. Every rank calls it."""
        self.save_step_alone(step)
        self.ranks.wait()

    def save_step_alone(self, step: int) -> None:
        """Saves without waiting for the other ranks, which may have stopped."""
        if step != self._saved_step:
            meta = {"iter": step, "epoch": self.epoch}
            self.save_checkpoint(self.work_dir, f"step_{step}.pth", meta=meta)

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        self.check_finite()
        super().save_checkpoint(out_dir, filename, *args, **kwargs)
        is_in_work_folder = is_found_in(Path(out_dir, filename), self.work_dir)
        if is_in_work_folder and kwargs.get("save_optimizer", True):
            self._saved_step = (kwargs.get("meta") or {}).get("iter")

    def check_finite(self, loss: float = 0.0) -> None:
        """Stops a run that has diverged. It waits for the GPU."""
        if hasattr(self.optim_wrapper, "check_finite"):
            self.optim_wrapper.check_finite(loss)
            return
        # A stock wrapper has applied the step, so the weights show it.
        weight_norm = float(torch.nn.utils.get_total_norm(self.model.parameters()))
        if not math.isfinite(loss + weight_norm):
            raise UserError(
                "The loss or the weights are not finite; no checkpoint holds them.\n"
                "Train in a new --work-dir with a lower optim_wrapper.optimizer.lr."
            )
