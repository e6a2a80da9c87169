"""The learning-rate schedule."""

import math
from typing import Any

from mmengine.optim import _ParamScheduler
from mmpretrain.registry import PARAM_SCHEDULERS

from cmtmae_mm.errors import check_share


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_ParamScheduler):
    """A linear rise over the first `warmup` share of the run, then a cosine fall to zero.

    The runner supplies `end`, so the schedule follows the length of the run.
    """

    def __init__(
        self, optimizer: Any, warmup: float, epoch_length: int = 0, **options: Any
    ) -> None:
        check_share("param_scheduler.warmup", warmup)
        self.warmup = warmup
        super().__init__(optimizer, param_name="lr", **options)

    def _get_value(self) -> list[float]:
        steps = self.end - self.begin
        rise = round(self.warmup * steps)
        if self.last_step < rise:
            factor = (self.last_step + 1) / rise
        else:
            factor = (1 + math.cos(math.pi * (self.last_step - rise) / max(1, steps - rise))) / 2
        return [rate * factor for rate in self.base_values]
