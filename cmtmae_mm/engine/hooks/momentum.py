"""Updates the momentum encoder."""

from typing import Any

from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS


@HOOKS.register_module()
class MomentumHook(Hook):
    """Runs once after each optimiser step; the model's own methods run for every micro-batch."""

    priority = "HIGH"

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        model = runner.bare_model
        if model.momentum_encoder and runner.optim_wrapper.should_update():
            model.momentum_encoder.update(model.backbone)
