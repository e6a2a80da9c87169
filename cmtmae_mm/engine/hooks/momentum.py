"""Updates the momentum encoder."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from cmtmae_mm.runtime.devices import unwrapped


@HOOKS.register_module()
class MomentumHook(Hook):
    """Acts once after each optimiser step, under any loop. `SetupHook` adds it if it is missing."""

    priority = "HIGH"

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        model = unwrapped(runner.model)
        first = self is next(hook for hook in runner.hooks if isinstance(hook, MomentumHook))
        if first and model.momentum_encoder and runner.optim_wrapper.should_update():
            model.momentum_encoder.update(model.backbone)
