"""Compares mixed precision and compiled blocks with eager fp32, on one batch under one mask."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.fits import CentreCrops
from cmtmae_mm.data.sources.files import sample_photos
from cmtmae_mm.engine.optim.wrapper import DTYPES
from cmtmae_mm.errors import first_line
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.runtime.devices import auto_precision

IMAGES = 4
# Relative errors. An untrained model's loss hardly depends on its weights, but its gradient does.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.02, 0.15
LOSS_SCALE = 1024  # keeps fp16's gradients from vanishing


class Check(NamedTuple):
    """The outcome of one of a rehearsal's checks."""

    name: str
    passed: bool
    text: str


class _StepResult(NamedTuple):
    loss: float
    gradient: Tensor  # of all parameters, in one vector


def check_numerics(model: CMTMAE, precision: str) -> list[Check]:
    """Checks mixed precision, and compiled blocks in the run's `precision`.

    The model must be on its device, and is of no use afterwards.
    """
    images = CentreCrops(sample_photos()).batches(IMAGES, model.input_size)[0].tiles
    inputs = model.data_preprocessor({"inputs": images})["inputs"]
    model.set_compiled(False)
    with torch.no_grad():
        mask = model.predict_masked(inputs).mask
    model.masker.register_forward_hook(lambda *_: mask)  # rounding could change a patch's rank

    @cache
    def in_eager_fp32() -> _StepResult:
        return _step(model, inputs, "fp32")

    def check(name: str, precision: str, is_compiled: bool) -> Check:
        try:
            exact = in_eager_fp32()
            model.set_compiled(is_compiled)
            with torch._dynamo.config.patch(suppress_errors=False):
                return _compare(name, _step(model, inputs, precision), exact)
        except Exception as error:  # a missing compiler, header or Triton each raise their own kind
            return Check(name, passed=False, text=f"The {name} step fails: {first_line(error)}.")

    # This one comes first, since bf16 rounds the teacher for good.
    compiled = check("compiled", precision, is_compiled=True)
    mixed_precision = _mixed_precision(precision)
    mixed = check(mixed_precision, mixed_precision, is_compiled=False)
    return [mixed, compiled]


def _mixed_precision(run_precision: str) -> str:
    """Returns the run's mixed precision, or else the device's, or else bf16."""
    for precision in (run_precision, auto_precision()):
        if precision != "fp32":
            return precision
    return "bf16"


def _step(model: CMTMAE, inputs: Tensor, precision: str) -> _StepResult:
    model.zero_grad()
    model.set_teacher_precision(precision == "bf16")
    is_mixed = precision != "fp32"
    dtype = DTYPES[precision] if is_mixed else None
    with torch.autocast(inputs.device.type, dtype, enabled=is_mixed):
        terms = model.loss(inputs)
        loss = torch.stack(list(terms.values())).sum()
    (LOSS_SCALE * loss).backward()
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return _StepResult(loss.item(), torch.cat(gradients))


def _compare(name: str, result: _StepResult, exact: _StepResult) -> Check:
    loss_error = abs(result.loss / exact.loss - 1)
    gradient_error = float((result.gradient - exact.gradient).norm() / exact.gradient.norm())
    passed = loss_error <= LOSS_TOLERANCE and gradient_error <= GRADIENT_TOLERANCE
    text = (
        f"The {name} loss is {loss_error:.2%} from eager fp32's, and its gradient "
        f"{gradient_error:.2%}."
    )
    return Check(name, passed, text)
