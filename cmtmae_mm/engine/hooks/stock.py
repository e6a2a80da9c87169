"""mmengine's default hooks, without the wait for the GPU unless a logger needs it."""

from typing import Any

from mmengine.hooks import RuntimeInfoHook
from mmengine.runner import Runner

from cmtmae_mm.data.pipelines import type_name

# mmengine lets None remove only these.
STOCK = ("runtime_info", "timer", "sampler_seed", "logger", "param_scheduler", "checkpoint")


class QuietRuntimeInfoHook(RuntimeInfoHook):
    """Keeps the message hub up to date, except for the losses, which it would have to read."""

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        pass


def with_stock_hooks(default_hooks: dict | None, custom_hooks: list | None) -> dict[str, Any]:
    """A `LoggerHook` brings the two hooks whose values it prints."""
    hooks = {"logger": None, "sampler_seed": None, **(default_hooks or {})}
    if isinstance(hooks["logger"], dict):
        hooks["logger"].setdefault("type", "LoggerHook")
    given = (*hooks.values(), *(custom_hooks or ()))
    logs = hooks["logger"] or any("LoggerHook" in (type_name(h), type(h).__name__) for h in given)
    info = {"type": "RuntimeInfoHook"} if logs else QuietRuntimeInfoHook()
    needed = {"runtime_info": info, "timer": {"type": "IterTimerHook"} if logs else None}
    hooks = {name: hook for name, hook in hooks.items() if hook is not None or name in STOCK}
    return hooks | {name: hooks.get(name) or hook for name, hook in needed.items()}
