"""Read mmengine's checkpoints under `weights_only`, and write ones that need no allow-list.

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


def _history_statistic(owner: object, name: str) -> Any:
    """Stands in for `getattr`, through which the history pickles its four statistics."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise ValueError(f"the file asks for attribute {name!r} of {owner!r}")
    return getattr(owner, name)


def _allowed() -> list[Any]:
    array, scalar = np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]
    return [
        HistoryBuffer,
        (_history_statistic, "builtins.getattr"),
        ConfigDict,  # the record of a timm backbone may hold one
        argparse.Namespace,  # timm's and Meta's training scripts save their arguments
        np.ndarray,
        np.dtype,
        *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
        *((array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    ]


def allowing_log_history() -> AbstractContextManager:
    """On leaving, torch forgets all that it was given, so the user's own entries are left out."""
    present = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([each for each in _allowed() if each not in present])


def load_safely(path: Path) -> Any:
    with allowing_log_history():
        return torch.load(path, map_location="cpu", weights_only=True)


class PlainCheckpointHook(Hook):
    """Drops the log history and functions from checkpoints, so that any `torch.load` opens them."""

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        schedulers = checkpoint.get("param_schedulers")
        for state in schedulers if isinstance(schedulers, list) else ():
            for name in [name for name, value in state.items() if callable(value)]:
                del state[name]  # the rebuilt scheduler has its functions already
        info = {
            key: value.item() if isinstance(value, np.generic) else value
            for key, value in checkpoint["message_hub"]["runtime_info"].items()
            if not key.startswith(("val/", "test/"))
        }
        checkpoint["message_hub"] = {
            "log_scalars": {},
            "runtime_info": info,
            "resumed_keys": dict.fromkeys(info, True),
        }
