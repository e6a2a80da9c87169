"""When pre-training saves."""

from pathlib import Path
from typing import Any

from mmpretrain.registry import HOOKS

from cmtmae_mm.engine.pretrain_runner import PretrainHook, PretrainRunner
from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.checkpoints import series_in


@HOOKS.register_module()
class StepCheckpointHook(PretrainHook):
    """Saves every few `minutes`, on a stop signal and at the end, and keeps the newest `keep`.

    Args:
        steps: Also save at every multiple of this step count.
    """

    priority = "VERY_LOW"

    def __init__(self, minutes: float = 10, steps: int | None = None, keep: int = 2) -> None:
        if keep < 1:
            raise UserError(f"checkpoint.keep is {keep}; it must be 1 or more.")
        self.seconds, self.steps, self.keep = 60 * minutes, steps, keep
        self._saved_at = 0.0

    def after_train_iter(self, runner: PretrainRunner, *args: Any, **kwargs: Any) -> None:
        sync, step = runner.train_loop.sync, runner.iter + 1
        due = sync.seconds - self._saved_at >= self.seconds or (
            self.steps and step % self.steps == 0
        )
        if due or sync.signal_number or step == runner.max_iters:
            runner.save_step(step)
            if runner.rank == 0:
                self._prune(Path(runner.work_dir), step)
            self._saved_at = sync.seconds

    def _prune(self, folder: Path, step: int) -> None:
        """Counts back from the file just written: one with a later number may be a damaged one."""
        older = [path for path in series_in(folder, "step") if int(path.stem[5:]) <= step]
        for path in (*older[self.keep :], *folder.glob(".step_*.partial")):
            path.unlink()
