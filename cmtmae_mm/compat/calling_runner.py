"""Lets a model find the runner that is initialising it.

Can go when mmengine lets a model bring its own hooks.
"""

import inspect
from typing import Any

from mmengine.runner import Runner


def calling_runner() -> Any:
    """None outside a runner."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "_init_model_weights" and isinstance(
            owner := frame.f_locals.get("self"), Runner
        ):
            return owner
    return None
