"""Lets a model find the runner that is initialising it.

Can go when mmengine lets a model bring its own hooks.
"""

import inspect
from typing import Any

from mmengine._strategy import BaseStrategy
from mmengine.runner import Runner


def calling_runner() -> Any:
    """None outside a runner."""
    return _initialiser(Runner)


def under_flexible_runner() -> bool:
    """It leaves the model to a strategy, which takes no hooks."""
    return _initialiser(BaseStrategy) is not None


def _initialiser(kind: type) -> Any:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "_init_model_weights" and isinstance(
            owner := frame.f_locals.get("self"), kind
        ):
            return owner
    return None
