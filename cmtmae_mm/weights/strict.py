"""Loading that fails on any missing, left-over or misshapen tensor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.weights.keys import State

SAME_CONFIG = "Use the config of the same architecture."


class Uninitialised(TorchFunctionMode):
    """Skips the random draws of a network that is built in order to be loaded, strictly."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in (nn.init.kaiming_uniform_, torch.Tensor.uniform_):
            return args[0] if args else (kwargs or {})["tensor"]
        return function(*args, **(kwargs or {}))


def load_strictly(
    module: nn.Module,
    state: State,
    source: str | Path,
    optional: tuple[str, ...] = (),
    cure: str = SAME_CONFIG,
) -> str:
    """Copies `state` into `module`, and returns a line for the log.

    Tensors whose names start with one of `optional` may be absent from either side.
    """
    own = module.state_dict()
    shared = own.keys() & state.keys()
    problems = {
        "lacks": [name for name in own.keys() - shared if not name.startswith(optional)],
        "has no place for": [n for n in state.keys() - shared if not n.startswith(optional)],
        "has another shape for": [
            f"{name} ({tuple(state[name].shape)}, not {tuple(own[name].shape)})"
            for name in shared
            if state[name].shape != own[name].shape
        ],
    }
    for problem, names in problems.items():
        if names:
            holder = "the model" if problem == "has no place for" else "the file"
            raise UserError(
                f"{source} does not fit {type(module).__name__}: {holder} {problem} "
                f"{some(names)}. {cure}"
            )
    module.load_state_dict({name: state[name] for name in shared}, strict=False)
    line = f"Loaded {len(shared)} of {len(own)} tensors of {type(module).__name__} from {source}"
    fresh = own.keys() - shared
    return f"{line}; new to this model: {some(fresh, 2)}" if fresh else line
