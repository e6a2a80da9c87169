"""Learning-rate schedules, given in shares of the run so that they follow its length."""

import math
from collections.abc import Sequence
from typing import Any

from mmengine.optim import _ParamScheduler
from mmpretrain.registry import PARAM_SCHEDULERS

from cmtmae_mm.errors import check_share


class _WarmupLR(_ParamScheduler):
    """A linear rise over the first `warmup` share of the run, then `fall`.

    The runner supplies `end` and `epoch_length`.
    """

    def __init__(
        self, optimizer: Any, warmup: float, epoch_length: int = 0, **options: Any
    ) -> None:
        check_share("param_scheduler.warmup", warmup)
        self.warmup = warmup
        super().__init__(optimizer, param_name="lr", **options)

    def fall(self, progress: float) -> float:
        """Returns the share of the peak rate, as `progress` runs from 0 to 1 after the warm-up."""
        raise NotImplementedError

    def _get_value(self) -> list[float]:
        steps = self.end - self.begin
        warmup_steps = round(self.warmup * steps)
        if self.last_step < warmup_steps:
            factor = (self.last_step + 1) / warmup_steps
        else:
            factor = self.fall((self.last_step - warmup_steps) / max(1, steps - warmup_steps))
        return [rate * factor for rate in self.base_values]

    def load_state_dict(self, state_dict: dict) -> None:
        """A run resumed with another length follows the new one."""
        super().load_state_dict({**state_dict, "end": self.end})


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_WarmupLR):
    def fall(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@PARAM_SCHEDULERS.register_module()
class WarmupLinearLR(_WarmupLR):
    def fall(self, progress: float) -> float:
        return 1 - progress


@PARAM_SCHEDULERS.register_module()
class WarmupStepLR(_WarmupLR):
    """Falls to a tenth at each of `drops`, which are shares of the whole run."""

    def __init__(self, optimizer: Any, drops: Sequence[float], **options: Any) -> None:
        self.drops = list(drops)
        super().__init__(optimizer, **options)

    def fall(self, progress: float) -> float:
        steps = self.end - self.begin
        passed = [drop for drop in self.drops if self.last_step >= round(drop * steps)]
        return 0.1 ** len(passed)
