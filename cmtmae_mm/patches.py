"""All that importing the package changes in other packages. docs/openmmlab.md says why.

Here, a runner tells our models about itself, and mmengine's loader reads our files. Three changes
must come before an import, and are in `compat/`: `multimodal.py`, `noise.py` and `mmcv_ops.py`.
"""

from collections.abc import Iterator
from functools import wraps
from typing import Any

from mmengine._strategy import BaseStrategy
from mmengine.runner import Runner
from mmengine.runner.checkpoint import CheckpointLoader
from torch import nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models import CMTMAE, Student
from cmtmae_mm.weights.mmengine_loader import load_from_local, load_from_safetensors

SAFETENSORS_PATTERNS = [r".*\.safetensors$", r"https?://.*\.safetensors$"]

_stock_register_hooks = Runner.register_hooks
_stock_init_model_weights = BaseStrategy._init_model_weights


def apply_patches() -> None:
    Runner.register_hooks = _register_hooks_of_model_too
    BaseStrategy._init_model_weights = _refuse_flexible_runner
    CheckpointLoader.register_scheme(SAFETENSORS_PATTERNS, load_from_safetensors, force=True)
    CheckpointLoader.register_scheme("", load_from_local, force=True)


@wraps(_stock_register_hooks)
def _register_hooks_of_model_too(runner: Runner, *args: Any, **kwargs: Any) -> None:
    """Lets our models join the runner. Can go when mmengine lets a model bring its own hooks."""
    _stock_register_hooks(runner, *args, **kwargs)
    for model in _our_models(runner.model):
        model.join_runner(runner)


@wraps(_stock_init_model_weights)
def _refuse_flexible_runner(strategy: BaseStrategy, model: nn.Module) -> nn.Module:
    if any(isinstance(ours, CMTMAE) for ours in _our_models(model)):
        raise UserError(
            "FlexibleRunner would neither start stage 2 nor update the momentum encoder. "
            "Use mmengine's Runner, or mmpretrain.PretrainRunner."
        )
    return _stock_init_model_weights(strategy, model)


def _our_models(module: nn.Module) -> Iterator[CMTMAE | Student]:
    """Yields the outermost of our models within a module."""
    if isinstance(module, CMTMAE | Student):
        yield module
    else:
        for child in module.children():
            yield from _our_models(child)
