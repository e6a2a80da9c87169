"""Runners, the pre-training loop, hooks and optimisers."""

from cmtmae_mm.engine.finetune_runner import FinetuneRunner
from cmtmae_mm.engine.hooks.adapt import AdaptHook
from cmtmae_mm.engine.hooks.checkpoint import StepCheckpointHook
from cmtmae_mm.engine.hooks.damaged_images import DamagedImagesHook
from cmtmae_mm.engine.hooks.finetune import FinetuneHook
from cmtmae_mm.engine.hooks.frozen_features import FrozenFeaturesHook
from cmtmae_mm.engine.hooks.keep_head import KeepHeadHook
from cmtmae_mm.engine.hooks.momentum import MomentumHook
from cmtmae_mm.engine.hooks.monitor import MonitorHook
from cmtmae_mm.engine.hooks.progress import ProgressHook
from cmtmae_mm.engine.hooks.setup import SetupHook
from cmtmae_mm.engine.hooks.teacher_store import TeacherStoreHook
from cmtmae_mm.engine.hooks.trial import TrialHook
from cmtmae_mm.engine.hooks.whiten import WhitenHook
from cmtmae_mm.engine.loop import PretrainLoop
from cmtmae_mm.engine.optim.layer_decay import LayerDecayConstructor
from cmtmae_mm.engine.optim.muon import MuonAdamW
from cmtmae_mm.engine.optim.schedulers import WarmupCosineLR, WarmupLinearLR, WarmupStepLR
from cmtmae_mm.engine.optim.wrapper import GuardedOptimWrapper
from cmtmae_mm.engine.pretrain_runner import PretrainRunner
from cmtmae_mm.engine.runner import StrictRunner

__all__ = [
    "AdaptHook",
    "DamagedImagesHook",
    "FinetuneHook",
    "FinetuneRunner",
    "FrozenFeaturesHook",
    "GuardedOptimWrapper",
    "KeepHeadHook",
    "LayerDecayConstructor",
    "MomentumHook",
    "MonitorHook",
    "MuonAdamW",
    "PretrainLoop",
    "PretrainRunner",
    "ProgressHook",
    "SetupHook",
    "StepCheckpointHook",
    "StrictRunner",
    "TeacherStoreHook",
    "TrialHook",
    "WarmupCosineLR",
    "WarmupLinearLR",
    "WarmupStepLR",
    "WhitenHook",
]
