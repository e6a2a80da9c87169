"""The import paths that a release had.

Stays for as long as programs written against those releases must run.
"""

import sys
from importlib import import_module

MOVED = {
    "engine.pipeline": "auto.pipeline",
    "engine.checkpoint_hook": "engine.hooks.checkpoint",
    "engine.damage_hook": "engine.hooks.damaged_images",
    "engine.momentum_hook": "engine.hooks.momentum",
    "engine.monitor_hook": "engine.hooks.monitor",
    "engine.progress_hook": "engine.hooks.progress",
    "engine.teacher_store_hook": "engine.hooks.teacher_store",
    "engine.layer_decay": "engine.optim.layer_decay",
    "engine.optim_wrapper": "engine.optim.wrapper",
    "engine.schedule": "engine.optim.schedulers",
}


def serve_old_paths() -> None:
    for old, new in MOVED.items():
        module = sys.modules[f"cmtmae_mm.{old}"] = import_module(f"cmtmae_mm.{new}")
        package, _, name = f"cmtmae_mm.{old}".rpartition(".")
        setattr(sys.modules[package], name, module)
