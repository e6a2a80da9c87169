"""Mixed precision and compiled blocks against eager fp32, on one batch under one mask."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.fits import CentreCrops
from cmtmae_mm.data.sources.samples import sample_photos
from cmtmae_mm.engine.optim.wrapper import DTYPES
from cmtmae_mm.errors import first_line
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.runtime.devices import auto_precision

IMAGES = 4
# Relative errors. An untrained model's loss hardly depends on its weights, but its gradient does.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.02, 0.15
LOSS_SCALE = 1024  # keeps fp16's gradients from vanishing


class Check(NamedTuple):
    name: str
    passed: bool
    text: str


class _Result(NamedTuple):
    loss: float
    gradient: Tensor


def check_numerics(model: CMTMAE, precision: str) -> list[Check]:
    """For a run in this precision; one in fp32 has the device's mixed one checked too.

    The model must be on the device, and is used up.
    """
    images = CentreCrops(sample_photos()).batches(IMAGES, model.input_size)[0].tiles
    inputs = model.data_preprocessor({"inputs": images})["inputs"]
    model.set_compiled(False)
    with torch.no_grad():
        mask = model.predict_masked(inputs).mask
    model.masker.register_forward_hook(lambda *_: mask)  # rounding could change a patch's rank
    exact = cache(lambda: _run(model, inputs, "fp32"))

    def check(name: str, precision: str) -> Check:
        try:
            expected = exact()
            model.set_compiled(name == "compiled")
            with torch._dynamo.config.patch(suppress_errors=False):
                return _compare(name, _run(model, inputs, precision), expected)
        except Exception as error:  # a missing compiler, header or Triton each raise their own kind
            return Check(name, False, f"The {name} step fails: {first_line(error)}.")

    compiled = check("compiled", precision)  # first, since bf16 rounds the teacher for good
    mixed = next(each for each in (precision, auto_precision(), "bf16") if each != "fp32")
    return [check(mixed, mixed), compiled]


def _run(model: CMTMAE, inputs: Tensor, precision: str) -> _Result:
    model.zero_grad()
    model.set_teacher_precision(precision == "bf16")
    is_mixed = precision != "fp32"
    with torch.autocast(inputs.device.type, DTYPES[precision] if is_mixed else None, is_mixed):
        loss = torch.stack(list(model.loss(inputs).values())).sum()
    (LOSS_SCALE * loss).backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return _Result(loss.item(), torch.cat(gradients))


def _compare(name: str, found: _Result, exact: _Result) -> Check:
    loss = abs(found.loss / exact.loss - 1)
    gradient = float((found.gradient - exact.gradient).norm() / exact.gradient.norm())
    text = f"The {name} loss is {loss:.2%} from eager fp32's, and its gradient {gradient:.2%}."
    return Check(name, loss <= LOSS_TOLERANCE and gradient <= GRADIENT_TOLERANCE, text)
