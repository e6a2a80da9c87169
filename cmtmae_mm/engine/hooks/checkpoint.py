"""When pre-training saves."""

import time
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS

from cmtmae_mm.errors import Interrupted, UserError
from cmtmae_mm.weights.checkpoints import checkpoints_in
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, write_encoder


@HOOKS.register_module()
class StepCheckpointHook(Hook):
    """Saves every few `minutes`, on a stop signal and at the end, and keeps the newest `keep`.

    Args:
        steps: Also save at every multiple of this step count.
    """

    priority = "VERY_LOW"

    def __init__(self, minutes: float = 10, steps: int | None = None, keep: int = 2) -> None:
        if keep < 1:
            raise UserError(f"checkpoint.keep is {keep}; it must be 1 or more.")
        self.seconds, self.steps, self.keep = 60 * minutes, steps, keep

    def before_train(self, runner: Any) -> None:
        self._saved_at = time.monotonic()

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        loop, step = runner.train_loop, runner.iter + 1
        # One number carries both wishes: 0 go on, 1 save, more a signal's number.
        late = time.monotonic() - self._saved_at >= self.seconds
        wish = loop.ranks.largest(loop.stop.signal_number or late)
        if wish or step == loop.max_iters or (self.steps and step % self.steps == 0):
            runner.optim_wrapper.check_finite()
            if runner.rank == 0:
                runner.save_step(step)
                self._prune(Path(runner.work_dir), step)
            loop.ranks.wait()
            self._saved_at = time.monotonic()
        if wish > 1:
            raise Interrupted(wish)

    def _prune(self, folder: Path, step: int) -> None:
        """Counts back from the file just written: one with a later number may be a damaged one."""
        found = checkpoints_in(folder)
        older = found[found.index(folder / f"step_{step}.pth") :]
        for path in (*older[self.keep :], *folder.glob(".step_*.partial")):
            path.unlink()

    def after_train(self, runner: Any) -> None:
        path = Path(runner.work_dir, ENCODER_FILE)
        if runner.rank == 0:
            write_encoder(path, runner.bare_model.encoder_weights())
            runner.logger.info(f"Finished at step {runner.max_iters}. The encoder is {path}")
