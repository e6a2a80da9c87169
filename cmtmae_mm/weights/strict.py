"""Loading that fails on any missing, left-over or misshapen tensor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.weights.keys import State, not_under

SAME_CONFIG = "Use the config of the same architecture."


def load_strictly(
    module: nn.Module,
    state: State,
    source: str | Path,
    optional: tuple[str, ...] = (),
    cure: str = SAME_CONFIG,
) -> str:
    """Copies `state` into `module`, and returns a line for the log.

    Args:
        optional: Tensors whose names start with one of these may be absent from either side.
        cure: The advice that ends the message if the tensors do not fit.
    """
    module_name = type(module).__name__
    wanted = module.state_dict()
    misfit = _describe_misfit(wanted, state, optional)
    if misfit:
        raise UserError(f"{source} does not fit {module_name}: {misfit}. {cure}")

    shared = wanted.keys() & state.keys()
    module.load_state_dict({name: state[name] for name in shared}, strict=False)
    line = f"Loaded {len(shared)} of {len(wanted)} tensors of {module_name} from {source}"
    fresh = wanted.keys() - shared
    return f"{line}; new to this model: {some(fresh, 2)}" if fresh else line


def _describe_misfit(wanted: State, stored: State, optional: tuple[str, ...]) -> str | None:
    missing = not_under(optional, wanted).keys() - stored.keys()
    if missing:
        return f"the file lacks {some(missing)}"
    left_over = not_under(optional, stored).keys() - wanted.keys()
    if left_over:
        return f"the model has no place for {some(left_over)}"
    misshapen = [
        f"{name} ({tuple(stored[name].shape)}, not {tuple(wanted[name].shape)})"
        for name in wanted.keys() & stored.keys()
        if stored[name].shape != wanted[name].shape
    ]
    if misshapen:
        return f"the file has another shape for {some(misshapen)}"
    return None


class Uninitialised(TorchFunctionMode):
    """Skips the random draws of a network that is built in order to be loaded, strictly."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (nn.init.kaiming_uniform_, torch.Tensor.uniform_):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)
