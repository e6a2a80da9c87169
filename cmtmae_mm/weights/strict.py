"""Loading that fails on any missing, left-over or misshapen tensor."""

from pathlib import Path

from torch import nn

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.weights.keys import State

SAME_CONFIG = "Use the config of the same architecture."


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
