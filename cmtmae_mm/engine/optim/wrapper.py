"""Mixed precision, and a guard against non-finite gradients that never waits for the GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmpretrain.registry import OPTIM_WRAPPERS
from torch import Tensor, nn

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.engine.optim.muon import MuonAdamW
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.runtime.devices import auto_precision

NOT_FINITE = (
    "The loss or its gradient is not finite, and that step was not saved.\n"
    "Lower optim_wrapper.optimizer.lr in the config, and train it in a new --work-dir or after "
    "deleting its checkpoints. load_from=CHECKPOINT keeps the weights."
)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """From the first non-finite gradient on, `tripped` is 1 and no step changes anything.

    In fp16 the loss is scaled instead, and a step that overflows is skipped.

    Args:
        precision: `bf16`, `fp16`, `fp32`, or `auto` for the first of them that the device has.
        defer_check: Leave `check_finite`, which waits for the GPU, to the training loop.
    """

    def __init__(self, precision: str = "auto", defer_check: bool = False, **options: Any) -> None:
        super().__init__(**options)
        check_choice("optim_wrapper.precision", precision, ("auto", *DTYPES))
        self.defer_check = defer_check
        self._is_auto = precision == "auto"
        self._parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.tripped = torch.zeros((), device=self._parameters[0].device)
        self.grad_norm = torch.zeros_like(self.tripped)
        self._use(auto_precision() if self._is_auto else precision)

    def _use(self, precision: str) -> None:
        self.precision = precision
        self.bf16 = precision == "bf16"
        self.scaler = torch.amp.GradScaler(self.tripped.device.type, enabled=precision == "fp16")
        if isinstance(self.optimizer, MuonAdamW):
            self.optimizer.dtype = DTYPES[precision]

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        autocast = torch.autocast(self.tripped.device.type, dtype, enabled=self.precision != "fp32")
        with super().optim_context(model), autocast:
            yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        super().backward(self.scaler.scale(loss), **options)

    def step(self, **options: Any) -> None:
        self.scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if self.scaler.is_enabled():
            self._scaled_step(norm, **options)
        else:
            self._guarded_step(norm, **options)

    def _scaled_step(self, norm: Tensor, **options: Any) -> None:
        self.grad_norm = norm.where(norm.isfinite(), self.grad_norm)
        if self.clip_grad_kwargs:
            self._clip_grad()
        self.scaler.step(self.optimizer, **options)
        self.scaler.update()

    def _guarded_step(self, norm: Tensor, **options: Any) -> None:
        self.grad_norm = norm
        self.tripped = self.tripped.masked_fill(~norm.isfinite(), 1)
        if self.defer_check and self.optimizer.defaults.get("fused"):
            self.optimizer.found_inf = self.tripped  # the kernel skips, as it does for GradScaler
        else:
            self.check_finite()
        super().step(**options)

    def state_dict(self) -> dict:
        state = super().state_dict() | {"precision": self.precision}
        if self.scaler.is_enabled():
            state["loss_scaler"] = self.scaler.state_dict()
        return state

    def load_state_dict(self, state_dict: dict) -> None:
        """A run that did not begin in fp16 does not fall to it by itself."""
        self.keep_cpu_precision(state_dict.pop("precision", None))
        scaler_state = state_dict.pop("loss_scaler", None)
        if scaler_state:
            self.scaler.load_state_dict(scaler_state)
        elif self._is_auto and self.precision == "fp16":
            self._use("fp32")
        super().load_state_dict(state_dict)

    def keep_cpu_precision(self, begun_in: str | None) -> None:
        """On a CPU, `auto` is bf16 only for a run that began in it."""
        if self._is_auto and self.tripped.is_cpu and begun_in != "bf16":
            self._use("fp32")

    def check_finite(self, loss: float = 0.0) -> None:
        if self.tripped or not math.isfinite(loss):
            raise UserError(NOT_FINITE)


def precision_of(wrapper: OptimWrapper) -> str:
    """Returns the precision that any wrapper trains in, as a key of `DTYPES`."""
    if isinstance(wrapper, AmpOptimWrapper):
        names = {torch.bfloat16: "bf16", torch.float32: "fp32"}
        return names.get(wrapper.cast_dtype, "fp16")
    return getattr(wrapper, "precision", "fp32")


def check_amp(wrapper_config: Any) -> None:
    if type_name(wrapper_config) == "AmpOptimWrapper" and not torch.cuda.is_available():
        raise UserError(
            "mmengine's AmpOptimWrapper, which --amp chooses, needs a GPU. Leave it out; on a CPU, "
            "GuardedOptimWrapper with precision='bf16' gives mixed precision."
        )
