"""Reads mmengine's checkpoints under `weights_only`, and writes ones that need no allow-list.

mmengine pickles its log history, which current torch refuses to load. Can go when mmengine saves
plain data.
"""

import argparse
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from mmengine.runner import Runner

HISTORY_STATISTICS = ("min", "max", "mean", "current")
HISTORY_DTYPES = ("float32", "float64", "int32", "int64")
NUMPY_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")  # in NumPy 1 and 2


def load_safely(path: Path) -> Any:
    """Loads a checkpoint to the CPU without running any code of its own."""
    with allowing_log_history():
        return torch.load(path, map_location="cpu", weights_only=True)


def allowing_log_history() -> AbstractContextManager:
    """Returns a context in which `torch.load` accepts mmengine's log history."""
    # On leaving, torch forgets all that it was given, so the user's own entries are left out.
    already_allowed = torch.serialization.get_safe_globals()
    missing = [entry for entry in _safe_globals() if entry not in already_allowed]
    return torch.serialization.safe_globals(missing)


def _safe_globals() -> list[Any]:
    """Returns what a checkpoint may name. A pair is a function and the name that it answers to."""
    entries: list[Any] = [
        HistoryBuffer,
        (_history_statistic, "builtins.getattr"),
        ConfigDict,  # the record of a timm backbone may hold one
        argparse.Namespace,  # timm's and Meta's training scripts save their arguments
        np.ndarray,
        np.dtype,
    ]
    entries += [type(np.dtype(name)) for name in HISTORY_DTYPES]
    unpickle_array = np.empty(0).__reduce__()[0]
    unpickle_scalar = np.float64(0).__reduce__()[0]
    for module in NUMPY_MODULES:
        entries.append((unpickle_array, f"{module}._reconstruct"))
        entries.append((unpickle_scalar, f"{module}.scalar"))
    return entries


def _history_statistic(owner: object, name: str) -> Any:
    """Stands in for `getattr`, through which the history pickles its four statistics."""
    if owner is not HistoryBuffer or name not in HISTORY_STATISTICS:
        raise ValueError(f"the file asks for attribute {name!r} of {owner!r}")
    return getattr(owner, name)


class PlainCheckpointHook(Hook):
    """Drops the log history and functions from checkpoints, so that any `torch.load` opens them."""

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        schedulers = checkpoint.get("param_schedulers")
        if isinstance(schedulers, list):
            for state in schedulers:
                _drop_functions(state)
        checkpoint["message_hub"] = _without_history(checkpoint["message_hub"])


def _drop_functions(scheduler_state: dict[str, Any]) -> None:
    """Deletes a scheduler's functions, which it makes again when it is rebuilt."""
    for name, value in list(scheduler_state.items()):
        if callable(value):
            del scheduler_state[name]


def _without_history(message_hub: dict[str, Any]) -> dict[str, Any]:
    runtime_info = {}
    for key, value in message_hub["runtime_info"].items():
        if not key.startswith(("val/", "test/")):
            runtime_info[key] = value.item() if isinstance(value, np.generic) else value
    return {
        "log_scalars": {},
        "runtime_info": runtime_info,
        "resumed_keys": dict.fromkeys(runtime_info, True),
    }
