"""Mixed precision, and a guard against non-finite gradients that never waits for the GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmpretrain.registry import OPTIM_WRAPPERS
from torch import nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.runtime.devices import has_bf16


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """From the first non-finite gradient on, `tripped` is 1 and no step changes anything.

    Args:
        precision: `bf16`, `fp32`, or `auto` for bf16 on GPUs that have it.
        defer_check: Leave `check_finite`, which waits for the GPU, to the training loop.
    """

    def __init__(self, precision: str = "auto", defer_check: bool = False, **options: Any) -> None:
        super().__init__(**options)
        check_choice("optim_wrapper.precision", precision, ("auto", "bf16", "fp32"))
        self.bf16 = precision == "bf16" or (precision == "auto" and has_bf16())
        self.defer_check = defer_check
        self._parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.tripped = torch.zeros((), device=self._parameters[0].device)
        self.grad_norm = torch.zeros_like(self.tripped)

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        autocast = torch.autocast(self.tripped.device.type, torch.bfloat16, enabled=self.bf16)
        with super().optim_context(model), autocast:
            yield

    def step(self, **options: Any) -> None:
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        self.grad_norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        self.tripped = self.tripped.masked_fill(~self.grad_norm.isfinite(), 1)
        if self.defer_check and self.optimizer.defaults.get("fused"):
            self.optimizer.found_inf = self.tripped  # the kernel skips, as it does for GradScaler
        else:
            self.check_finite()
        super().step(**options)

    def check_finite(self, loss: float = 0.0) -> None:
        if self.tripped or not math.isfinite(loss):
            raise UserError(
                "The loss or its gradient is not finite; that step was neither applied nor saved.\n"
                "Train in a new --work-dir with --cfg-options optim_wrapper.optimizer.lr=LOWER; "
                "add resume=False load_from=CHECKPOINT to keep the weights."
            )


def precision_of(wrapper: OptimWrapper) -> str:
    if isinstance(wrapper, AmpOptimWrapper):
        names = {torch.bfloat16: "bf16", torch.float32: "fp32"}
        return names.get(wrapper.cast_dtype, "fp16")
    return "bf16" if getattr(wrapper, "bf16", False) else "fp32"
