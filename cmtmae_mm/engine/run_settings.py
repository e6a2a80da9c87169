"""The settings that decide a pre-training run's result, which its checkpoints record."""

from typing import Any

from mmengine.config import Config

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.engine.loop import PretrainLoop
from cmtmae_mm.engine.settings import Settings, flat_settings, may_change
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.models.parts import is_ours, plain

# These hooks only watch or save a run, or are in every run. Any other may change its weights.
PASSIVE_HOOKS = {
    "CheckpointHook",
    "DamagedImagesHook",
    "DistSamplerSeedHook",
    "EmptyCacheHook",
    "IterTimerHook",
    "LoggerHook",
    "MomentumHook",
    "MonitorHook",
    "ParamSchedulerHook",
    "ProfilerHook",
    "ProgressHook",
    "RuntimeInfoHook",
    "SetupHook",
    "StepCheckpointHook",
    "TeacherStoreHook",
    "VisualizationHook",
}


def run_settings(config: Config, model: CMTMAE, loop: PretrainLoop) -> Settings:
    """Returns what a resumed run must share with this one. The keys are stored."""
    settings = {
        **_teacher_settings(model),
        **_loop_settings(loop),
        "seed": config.get("randomness", {}).get("seed"),
        **deciding_sections(config),
    }
    return {key: value for key, value in flat_settings(settings).items() if not may_change(key)}


def _teacher_settings(model: CMTMAE) -> Settings:
    first = model.target_generator
    settings = {
        "teacher_fingerprint": first.fingerprint if first else None,
        "teacher_class": type(first).__name__ if first and not is_ours(first) else None,
    }
    for name, teacher in model.teachers.items():
        if teacher is not first:
            settings[f"the fingerprint of the teacher {name}"] = teacher.fingerprint
    return settings


def _loop_settings(loop: PretrainLoop) -> Settings:
    store = loop.store
    return {
        "image_list": loop.dataloader.fingerprint(),
        "images_per_step": loop.sampler.step_size,
        "max_epochs": loop.sampler.epochs,
        "times_seen": store.cycles.times_seen if store else None,
        "window_steps": store.cycles.round_steps if store else None,
        "mirror": store.mirror if store and store.mirror else None,
        "shift": store.shift if store and store.shift else None,
    }


def deciding_sections(config: Config) -> dict[str, Any]:
    """Returns the parts of a config that decide the result, as plain data."""
    content = config.to_dict()
    loader = content["train_dataloader"]
    deciding = {
        "model": content.get("model"),
        "optim_wrapper": content.get("optim_wrapper"),
        "param_scheduler": content.get("param_scheduler"),
        "auto_scale_lr": content.get("auto_scale_lr"),
        **active_hooks(content),
        "dataset": loader["dataset"],
        "sampler": loader.get("sampler"),
    }
    if "drop_last" in loader:
        deciding["drop_last"] = loader["drop_last"]
    return plain(deciding)


def hook_settings(config: Any) -> Settings:
    """Returns the settings of the hooks that may change the weights."""
    return flat_settings(active_hooks(config))


def active_hooks(config: Any) -> dict[str, dict]:
    """Returns the hooks that may change the weights. A custom one goes by its place among those."""
    default_hooks = config.get("default_hooks") or {}
    custom_hooks = config.get("custom_hooks") or ()
    return {
        "default_hooks": {name: hook for name, hook in default_hooks.items() if _is_active(hook)},
        "custom_hooks": dict(enumerate(filter(_is_active, custom_hooks))),
    }


def _is_active(hook: Any) -> bool:
    name = type_name(hook)
    return bool(name) and name not in PASSIVE_HOOKS
