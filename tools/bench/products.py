"""The machine's ceiling: a large square product, by each installed library that has one."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from bench.setting import Work, repeated
from cmtmae_mm.engine.optim.wrapper import DTYPES
from cmtmae_mm.runtime.devices import best_device, keep_freed_memory

# On a CPU, larger matrices wait for memory, and powers of two fit its cache badly.
SIZE, TIMES = (8192, 1) if torch.cuda.is_available() else (1500, 8)
FLOPS = TIMES * 2 * SIZE**3


def _in_a_row(product: Callable[[], object]) -> Work:
    def step() -> None:
        for _ in range(TIMES):
            product()

    return repeated(step)


def _matrices(precision: str) -> torch.Tensor:
    keep_freed_memory()  # or a library that allocates its result would pay for page faults
    return torch.randn(3, SIZE, SIZE, device=best_device(), dtype=DTYPES[precision])


def _by_torch(precision: str) -> Work:
    a, b, out = _matrices(precision)
    return _in_a_row(lambda: torch.mm(a, b, out=out))


def _by_onednn(precision: str) -> Work:
    a, b, _ = _matrices(precision)
    return _in_a_row(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))


def _by_numpy(precision: str) -> Work:
    a, b, out = _matrices(precision).numpy()
    return _in_a_row(lambda: np.matmul(a, b, out=out))


def contenders(precision: str) -> dict[str, Callable[[], Work]]:
    """By the name of the library and the precision."""
    libraries = {"torch": _by_torch}
    if not torch.cuda.is_available():
        if torch.backends.mkldnn.is_available():
            libraries["oneDNN"] = _by_onednn
        if precision == "fp32":
            libraries["NumPy"] = _by_numpy
    return {f"{name} {precision}": partial(build, precision) for name, build in libraries.items()}
