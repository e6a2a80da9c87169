"""Runners, the pre-training loop, hooks and optimisers."""

from cmtmae_mm.engine.checkpoint_hook import StepCheckpointHook
from cmtmae_mm.engine.damage_hook import DamagedImagesHook
from cmtmae_mm.engine.layer_decay import LayerDecayConstructor
from cmtmae_mm.engine.loop import PretrainLoop
from cmtmae_mm.engine.momentum_hook import MomentumHook
from cmtmae_mm.engine.monitor_hook import MonitorHook
from cmtmae_mm.engine.optim_wrapper import GuardedOptimWrapper
from cmtmae_mm.engine.pretrain_runner import PretrainRunner
from cmtmae_mm.engine.progress_hook import ProgressHook
from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.engine.schedule import WarmupCosineLR, WarmupLinearLR, WarmupStepLR
from cmtmae_mm.engine.teacher_store_hook import TeacherStoreHook

__all__ = [
    "DamagedImagesHook",
    "GuardedOptimWrapper",
    "LayerDecayConstructor",
    "MomentumHook",
    "MonitorHook",
    "PretrainLoop",
    "PretrainRunner",
    "ProgressHook",
    "StepCheckpointHook",
    "StrictRunner",
    "TeacherStoreHook",
    "WarmupCosineLR",
    "WarmupLinearLR",
    "WarmupStepLR",
]
