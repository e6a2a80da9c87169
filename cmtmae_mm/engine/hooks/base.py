"""The base of the hooks that read `PretrainLoop`'s state."""

from typing import Any

from mmengine.hooks import Hook

from cmtmae_mm.errors import UserError


class PretrainHook(Hook):
    def before_run(self, runner: Any) -> None:
        if not hasattr(runner, "save_step"):
            raise UserError(
                f"{type(self).__name__} needs runner_type='mmpretrain.PretrainRunner'. Under "
                "another runner, remove it and use mmengine's hooks."
            )
