"""Stops the run if too many images cannot be read."""

from typing import Any

from mmpretrain.registry import HOOKS

from cmtmae_mm.engine.loop import PretrainLoop
from cmtmae_mm.engine.pretrain_runner import PretrainHook, PretrainRunner
from cmtmae_mm.errors import UserError

ALWAYS_TOLERATED = 5  # images


@HOOKS.register_module()
class DamagedImagesHook(PretrainHook):
    """Stops the run once more than `max_share` of the files, and more than five, are damaged."""

    priority = "LOWEST"  # the step is complete, and can be saved

    def __init__(self, max_share: float = 0.1) -> None:
        self.max_share = max_share

    def before_train(self, runner: PretrainRunner) -> None:
        if self._too_many(runner.train_loop):  # they stopped the run, and may be back now
            runner.train_loop.damaged.clear()

    def after_train_iter(self, runner: PretrainRunner, *args: Any, **kwargs: Any) -> None:
        loop = runner.train_loop
        if self._too_many(loop):
            runner.save_step(runner.iter + 1)
            raise UserError(
                f"{len(loop.damaged):,} of the {len(loop.dataset):,} images cannot be read, more "
                f"than {self.max_share:.0%}. They are named above, and the run is saved.\n"
                "Replace them and run again, or remove them and start in a new --work-dir."
            )

    def _too_many(self, loop: PretrainLoop) -> bool:
        return len(loop.damaged) > max(ALWAYS_TOLERATED, self.max_share * len(loop.dataset))
