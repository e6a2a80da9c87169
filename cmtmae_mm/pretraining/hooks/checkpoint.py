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
        self.seconds = 60 * minutes
        self.steps = steps
        self.keep = keep
        self._saved_at = 0.0  # on the clock that the ranks share

    def after_train_iter(self, runner: PretrainRunner, *args: Any, **kwargs: Any) -> None:
        step = runner.iter + 1
        if not self._is_due(runner, step):
            return
        runner.save_step(step)
        if runner.rank == 0:
            self._prune(Path(runner.work_dir), step)
        self._saved_at = runner.train_loop.sync.seconds

    def _is_due(self, runner: PretrainRunner, step: int) -> bool:
        sync = runner.train_loop.sync
        if sync.signal_number or step == runner.max_iters:
            return True
        if self.steps and step % self.steps == 0:
            return True
        return sync.seconds - self._saved_at >= self.seconds

    def _prune(self, folder: Path, step: int) -> None:
        """Counts back from the file just written: one with a later number may be a damaged one."""
        newest_first = [
            path
            for path in series_in(folder, "step")
            if int(path.stem.removeprefix("step_")) <= step
        ]
        half_written = list(folder.glob(".step_*.partial"))
        for path in newest_first[self.keep :] + half_written:
            path.unlink()
