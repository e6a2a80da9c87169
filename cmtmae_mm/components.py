"""Imports every module that registers a type, so that a config can name it."""

from importlib import import_module

MODULES = (
    "models",
    "models.pyramid",
    "models.timm_backbone",
    "models.vitdet",
    "data.crops",
    "labels.stock",
    "compat.iter_loop",
    "engine.loop",
    "engine.pretrain_runner",
    "engine.optim.layer_decay",
    "engine.optim.muon",
    "engine.optim.schedulers",
    "engine.optim.wrapper",
    "evaluation.probes",
    "benchmarks.scores",
    "tasks",
    "tasks.many_bands",
    "pretraining.hooks.adapt",
    "pretraining.hooks.checkpoint",
    "pretraining.hooks.damaged_images",
    "pretraining.hooks.monitor",
    "pretraining.hooks.progress",
    "pretraining.hooks.teacher_store",
    "pretraining.hooks.whiten",
    "finetuning.hooks",
    "doctor.trial",
)


def register_components() -> None:
    for module in MODULES:
        import_module(f"cmtmae_mm.{module}")
