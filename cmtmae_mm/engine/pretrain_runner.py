"""Starting, resuming and saving a pre-training stage."""

import copy
import math
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine.config import Config
from mmengine.hooks import EMAHook, Hook, RuntimeInfoHook
from mmengine.logging import MMLogger
from mmengine.runner import BaseLoop, Runner
from mmpretrain.registry import MODELS, RUNNERS
from torch import nn

from cmtmae_mm import migrations
from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.data.reduced import REDUCED_FOLDER
from cmtmae_mm.data.sources.listing import LISTING_FILE, SIMPLE_LISTING
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.inherited import complete_pretraining, supply_size
from cmtmae_mm.engine.optim.layer_decay import check_stock_groups
from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.engine.settings import (
    Defaults,
    check_unchanged,
    class_defaults,
    cure,
    default_settings,
    hook_settings,
    keep_defaults,
    run_settings,
    split_batch,
)
from cmtmae_mm.engine.setup_hook import stage1_source
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.models.stage1 import find_stage1, restore, start_from
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.runtime.ranks import Ranks
from cmtmae_mm.weights.checkpoints import Checkpoint, checkpoints_in, is_found_in, read_pretraining
from cmtmae_mm.weights.config_text import parse_config
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, write_encoder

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


if TYPE_CHECKING:
    from cmtmae_mm.engine.loop import PretrainLoop


@RUNNERS.register_module()
class PretrainRunner(StrictRunner):
    """Runs `PretrainLoop`. Whatever the hooks, it saves on a signal and at the end."""

    has_console = owns_folder = True
    seeds_steps = False
    bare_model: CMTMAE
    train_loop: "PretrainLoop"
    _saved_step: int | None = None
    _begun_with: Defaults | None = None  # unless the run begins now

    @classmethod
    def from_cfg(cls, cfg: Any) -> Runner:
        """A run keeps the defaults that it began with, through both stages."""
        config = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
        begun_with = _defaults_of_begun_run(config)
        kept = keep_defaults(config, begun_with) if begun_with else {}
        runner: Any = super().from_cfg(config)
        runner._begun_with = begun_with
        runner.console.started()
        for key, value in kept.items():
            runner.logger.info(
                f"This run keeps {key}={value}, which was the default when it began."
            )
        return runner

    @classmethod
    def complete(cls, config: Config) -> None:
        folder = Path(config.get("work_dir", ""))
        saved = folder / Path(config.filename or "").name
        resumes = config.get("resume") is not False and saved.is_file() and checkpoints_in(folder)
        if resumes and migrations.keep_saved_recipe(config, load_config(saved)):
            warn(
                f"This run began without a rolling store, so it keeps the recipe saved in {saved}."
            )
        super().complete(config)
        complete_pretraining(config)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        # mmengine takes our steps for micro-batches here. None is ever lost.
        logger.addFilter(lambda record: not str(record.msg).startswith("Resumed iteration number"))
        return logger

    def build_model(self, model: Any) -> nn.Module:
        """Refuses what it can before a teacher is fetched."""
        self.ranks = Ranks()
        self.ranks.check_shared(Path(self.work_dir))
        if self.cfg.get("compile"):
            raise UserError("`compile` would trace the whole step. Set model.compile_blocks=True.")
        kind = MODELS.get(type_name(model)) if isinstance(model, dict) else type(model)
        if kind and not issubclass(kind, CMTMAE):
            raise UserError(
                f"PretrainRunner trains CMTMAE. For {kind.__name__}, use mmengine's Runner."
            )
        self.settle_start()
        if not self.start and self.cfg.model.get("stage") == 2:
            find_stage1(stage1_source(self.cfg, self.cfg.model.get("stage1_from")))
        built: Any = super().build_model(model)
        for loader in (self._train_dataloader, self._val_dataloader, self._test_dataloader):
            supply_size(loader, built.input_size)
        if type_name(dataset := (self._train_dataloader or {}).get("dataset", {})) == "ImageCrops":
            dataset["listing"] = self._saved_listing(dataset.get("listing"))
        return built

    def _saved_listing(self, given: str | None) -> str | None:
        """The run's own list of images, or stage 1's."""
        own, first = Path(self.work_dir), stage1_source(self.cfg, self.cfg.model.get("stage1_from"))
        if given and Path(given).is_file():
            return given
        for folder in (own, *([Path(first)] if first else [])):
            if folder.is_dir() and checkpoints_in(folder):
                if (folder / LISTING_FILE).is_file():
                    return str(folder / LISTING_FILE)
                record = read_pretraining(folder).record
                return SIMPLE_LISTING if record.has_simple_crops else None
        return None

    def register_hooks(self, default_hooks: Any = None, custom_hooks: Any = None) -> None:
        super().register_hooks(with_stock_hooks(default_hooks, custom_hooks), custom_hooks)
        self.register_hook(_FinishHook())
        for hook in self.hooks:
            if getattr(hook, "save_optimizer", False) and not hook.save_param_scheduler:
                raise UserError(
                    "With save_param_scheduler=False a resumed run would restart its schedule. "
                    "Remove it, or set save_optimizer=False too."
                )

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if isinstance(optim_wrapper, dict):
            check_stock_groups(optim_wrapper, self.bare_model)
        return super().build_optim_wrapper(optim_wrapper)

    def set_randomness(self, seed: int | None = None, **options: Any) -> None:
        """The loop takes its seed before the run is resumed."""
        if seed is None and checkpoints_in(folder := Path(self.work_dir)):
            seed = read_pretraining(folder).meta.get("seed")
        super().set_randomness(seed, **options)

    def train(self) -> nn.Module:
        self.console.started()
        with locked(Path(self.work_dir)) if self.rank == 0 else nullcontext():
            return super().train()

    def load_or_resume(self) -> None:
        if self._has_loaded:
            return
        super().load_or_resume()
        if checkpoints_in(folder := Path(self.work_dir)):
            self._saved_step = self.iter
        if self.rank == 0 and (listing := getattr(self.train_loop.dataset, "listing", None)):
            listing.save(folder / LISTING_FILE)

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict:
        """A new run may differ from the checkpoint's. A test takes that model as it was."""
        if self._resume:
            return super().load_checkpoint(filename, *args, **kwargs)
        checkpoint = read_pretraining(local_path(filename))
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        is_training = isinstance(self._train_loop, BaseLoop)
        (start_from if is_training else restore)(self.bare_model, checkpoint)
        self._has_loaded = True
        return checkpoint.content

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """The loop also takes its state from it."""
        record, loop = checkpoint.pretraining().record, self.train_loop
        if not record.settings or "optimizer" not in checkpoint.content:
            raise UserError(
                f"Cannot resume {checkpoint.path}: another runner wrote it, or it has no "
                "optimiser.\nSet resume=False to start a new work folder from its weights."
            )
        now, hint = run_settings(self), self._batch_hint(record.settings["images_per_step"])
        if record.settings["max_epochs"] != now["max_epochs"]:
            hint += f" To go on from these weights there, add load_from={checkpoint.path}"
        # Where the record lacks the hooks, its config has them.
        hooks = hook_settings(parse_config(checkpoint.meta.get("cfg", "")))
        before = {"teacher_class": now["teacher_class"], **hooks, **record.settings}
        defaults = default_settings(self.cfg, record.defaults)
        check_unchanged(before, now, checkpoint.path, hint, defaults)
        loop.restore(record)
        # The settings cover the data set, so mmengine need not compare it.
        checkpoint.meta["dataset_meta"] = getattr(loop.dataset, "metainfo", None)

    def _batch_hint(self, images_per_step: int) -> str:
        if images_per_step == self.train_loop.sampler.step_size:
            return ""
        largest = self.cfg.train_dataloader.batch_size
        return cure(split_batch(images_per_step, self.world_size, largest))

    def check_finite(self, loss: float = 0.0) -> None:
        """Waits for the GPU. A stock wrapper has applied the step, so the weights are looked at."""
        if hasattr(self.optim_wrapper, "check_finite"):
            self.optim_wrapper.check_finite(loss)
        elif not math.isfinite(
            loss + float(torch.nn.utils.get_total_norm(self.model.parameters()))
        ):
            raise UserError(
                "The loss or the weights are not finite; no checkpoint holds them.\n"
                "Train in a new --work-dir with a lower optim_wrapper.optimizer.lr."
            )

    def save_step(self, step: int) -> None:
        """On every rank: writes the state after `step` optimiser steps, unless a hook has."""
        self.save_alone(step)
        self.ranks.wait()

    def save_alone(self, step: int) -> None:
        """Without waiting for the other ranks, which may have stopped."""
        if step != self._saved_step:
            self.save_checkpoint(
                self.work_dir, f"step_{step}.pth", meta={"iter": step, "epoch": self.epoch}
            )

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Any hook's checkpoint gets the entries that docs/formats.md lists."""
        self.check_finite()
        meta = kwargs.get("meta") or {}
        defaults = class_defaults(self.cfg)
        for name, then in (self._begun_with or {}).items():
            defaults[name] = defaults.get(name, {}) | then
        settings = {"settings": run_settings(self), "defaults": defaults}
        run = self.bare_model.describe() | settings | self.train_loop.recorded()
        super().save_checkpoint(
            out_dir, filename, *args, **kwargs | {"meta": {**meta, "cmtmae": run}}
        )
        if kwargs.get("save_optimizer", True) and is_found_in(
            Path(out_dir, filename), self.work_dir
        ):
            self._saved_step = meta.get("iter")


def _defaults_of_begun_run(config: Config) -> Defaults:
    """From the checkpoint that it resumes, or else from its stage 1. A new run has none."""
    folder, model = Path(config.get("work_dir", "")), config.get("model") or {}
    source: str | None
    if checkpoints_in(folder):
        source = str(folder)
    elif config.get("load_from"):
        source = config.load_from if config.get("resume") else None
    else:
        source = stage1_source(config, model.get("stage1_from"))
    with suppress(UserError, OSError):  # the runner names the cause when it gets there
        return read_pretraining(local_path(source)).record.defaults if source else {}
    return {}


class PretrainHook(Hook):
    """The base of the hooks that read `PretrainLoop`'s state."""

    def before_run(self, runner: Runner) -> None:
        if not isinstance(runner, PretrainRunner):
            raise UserError(
                f"{type(self).__name__} needs runner_type='mmpretrain.PretrainRunner'. Under "
                "another runner, remove it and use mmengine's hooks."
            )


class _FinishHook(Hook):
    """Writes the last checkpoint if no other hook has, and the encoder file."""

    priority = "VERY_LOW"

    def after_train(self, runner: PretrainRunner) -> None:
        runner.save_step(runner.iter)
        if runner.rank == 0:
            shutil.rmtree(Path(runner.work_dir, REDUCED_FOLDER), ignore_errors=True)
            averages = (hook.ema_model.module for hook in runner.hooks if isinstance(hook, EMAHook))
            weights = runner.bare_model.encoder_weights()
            if average := next(averages, None):  # as in the checkpoints that it writes
                weights = weights._replace(state=average.backbone.state_dict())
            write_encoder(path := Path(runner.work_dir, ENCODER_FILE), weights)
            runner.logger.info(f"Finished at step {runner.iter}. The encoder is {path}")
