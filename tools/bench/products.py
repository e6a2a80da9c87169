"""The machine's ceiling: a large square product, by each installed library that has one."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from bench.setting import Work, repeated
from cmtmae_mm.engine.optim.wrapper import DTYPES
from cmtmae_mm.runtime.devices import best_device, keep_freed_memory

# On a CPU, larger matrices wait for memory, and powers of two fit its cache badly.
MATRIX_SIDE = 8192 if torch.cuda.is_available() else 1500
PRODUCTS_A_STEP = 1 if torch.cuda.is_available() else 8


def contenders(precision: str) -> dict[str, Callable[[], Work]]:
    """Returns a contender for each library, named after it and the precision."""
    libraries = {"torch": _by_torch}
    if not torch.cuda.is_available():
        if torch.backends.mkldnn.is_available():
            libraries["oneDNN"] = _by_onednn
        if precision == "fp32":
            libraries["NumPy"] = _by_numpy
    return {f"{name} {precision}": partial(build, precision) for name, build in libraries.items()}


def flops_a_step() -> int:
    return PRODUCTS_A_STEP * 2 * MATRIX_SIDE**3


def _by_torch(precision: str) -> Work:
    left, right, result = _three_matrices(precision)
    return _work_of(lambda: torch.mm(left, right, out=result))


def _by_onednn(precision: str) -> Work:
    left, right, _ = _three_matrices(precision)
    return _work_of(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))


def _by_numpy(precision: str) -> Work:
    left, right, result = _three_matrices(precision).numpy()
    return _work_of(lambda: np.matmul(left, right, out=result))


def _three_matrices(precision: str) -> torch.Tensor:
    keep_freed_memory()  # or a library that allocates its result would pay for page faults
    return torch.randn(3, MATRIX_SIDE, MATRIX_SIDE, device=best_device(), dtype=DTYPES[precision])


def _work_of(product: Callable[[], object]) -> Work:
    def step() -> None:
        for _ in range(PRODUCTS_A_STEP):
            product()

    return repeated(step)
