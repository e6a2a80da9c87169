"""Whether `torch.compile` works here."""

from random import SystemRandom

import torch

from cmtmae_mm.errors import first_line


def compiling_failure(device: torch.device) -> str | None:
    """Builds one small kernel, which a new constant keeps from coming out of a cache."""
    factor = SystemRandom().random()
    try:
        torch.compile(lambda x: (x * factor).sin(), dynamic=False)(torch.ones(8, device=device))
    except Exception as error:  # a missing compiler, header or Triton each raise their own kind
        return first_line(error)
    torch._dynamo.config.suppress_errors = True  # a block that still fails runs as it is
    return None
