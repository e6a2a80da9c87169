"""Compiling a step region by region, and whether `torch.compile` works here.

All blocks of a network share one compiled graph, so compiling takes a fraction of the whole step's
time, and DDP still reduces the gradients block by block.
"""

from collections.abc import Callable, Iterable
from functools import cache, wraps
from random import SystemRandom
from typing import Any, TypeVar, cast

import torch
from torch import nn

from cmtmae_mm.errors import first_line

Method = TypeVar("Method", bound=Callable)

STEPS_WORTH_COMPILING = 2000
MOST_VARIANTS = 64  # of one region: for each network, batch size and mode


def compilable(method: Method) -> Method:
    """Makes a module's method a region, which runs compiled after `set_compiled`."""

    @wraps(method)
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        options = getattr(module, "compile_options", None)
        if options is None or torch.compiler.is_compiling():
            return method(module, *args, **kwargs)
        return _compiled(method, **options)(module, *args, **kwargs)

    return cast(Method, call)


@cache
def _compiled(method: Callable, dynamic: bool | None) -> Callable:
    """Returns the one compiled form of a method, which all modules of its class share."""
    return torch.compile(method, dynamic=dynamic)


def set_compiled(
    network: nn.Module, blocks: Iterable[nn.Module], compiled: bool, sizes_vary: bool = False
) -> None:
    """Turns compiling on or off for the blocks and for the network's `compilable` methods.

    No module is wrapped, so the parameters keep their names.
    """
    dynamic = None if sizes_vary else False  # None lets torch generalise once a size has changed
    if compiled:
        limit = torch._dynamo.config.cache_size_limit
        torch._dynamo.config.cache_size_limit = max(limit, MOST_VARIANTS)
    for module in network.modules():
        vars(module)["compile_options"] = {"dynamic": dynamic} if compiled else None
    for block in blocks:
        block._compiled_call_impl = None
        if compiled:
            block.compile(dynamic=dynamic)


def compiling_failure(device: torch.device) -> str | None:
    """Returns why a small kernel cannot be compiled for the device, or None if it can."""
    factor = SystemRandom().random()  # a new constant keeps the kernel from coming out of a cache
    try:
        kernel = torch.compile(lambda x: (x * factor).sin(), dynamic=False)
        kernel(torch.ones(8, device=device))
    except Exception as error:  # a missing compiler, header or Triton each raise their own kind
        return first_line(error)
    torch._dynamo.config.suppress_errors = True  # a region that still fails runs as it is
    return None
