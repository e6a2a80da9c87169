"""Starting, resuming and saving a pre-training stage."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmpretrain.registry import MODELS, RUNNERS
from torch import nn

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.data.sources.listing import AS_RELEASED, LISTING_FILE
from cmtmae_mm.engine.hooks.finish import FinishHook
from cmtmae_mm.engine.hooks.setup import stage1_source
from cmtmae_mm.engine.hooks.stock import with_stock_hooks
from cmtmae_mm.engine.inherited import complete_pretraining, supply_size
from cmtmae_mm.engine.optim.layer_decay import check_stock_groups
from cmtmae_mm.engine.released_fast import keep_released_recipe
from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.engine.settings import (
    check_unchanged,
    cure,
    default_settings,
    migrated,
    run_settings,
    split_batch,
)
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.models.stage1 import find_stage1
from cmtmae_mm.runtime.console import Console
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.runtime.ranks import Ranks
from cmtmae_mm.weights.checkpoints import checkpoints_in, is_found_in, read_pretraining
from cmtmae_mm.weights.downloads import local_path


@RUNNERS.register_module()
class PretrainRunner(StrictRunner):
    """Runs `PretrainLoop`. Whatever the hooks, it saves on a signal and at the end."""

    _saved_step: int | None = None

    @classmethod
    def complete(cls, config: Config) -> None:
        if note := keep_released_recipe(config):
            warn(note)
        super().complete(config)
        complete_pretraining(config)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        self._console = Console(self.rank == 0, self.cfg.get("log_level", "INFO"))
        self._console.replace_stream_of(logger)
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
        if self.cfg.model.get("stage") == 2 and not self._continues:
            find_stage1(stage1_source(self.cfg, self.cfg.model.get("stage1_from")))
        built: Any = super().build_model(model)
        for loader in (self._train_dataloader, self._val_dataloader, self._test_dataloader):
            supply_size(loader, built.input_size)
        if type_name(dataset := (self._train_dataloader or {}).get("dataset", {})) == "ImageCrops":
            dataset["listing"] = self._saved_listing(dataset.get("listing"))
        return built

    def _saved_listing(self, given: str | None) -> str | None:
        """The run's own list of images, or stage 1's. A run of format version 1 has none."""
        own, first = Path(self.work_dir), stage1_source(self.cfg, self.cfg.model.get("stage1_from"))
        if given and Path(given).is_file():
            return given
        for folder in (own, *([Path(first)] if first else [])):
            if folder.is_dir() and checkpoints_in(folder):
                if (folder / LISTING_FILE).is_file():
                    return str(folder / LISTING_FILE)
                return AS_RELEASED if read_pretraining(folder).run["format_version"] == 1 else None
        return None

    def register_hooks(self, default_hooks: Any = None, custom_hooks: Any = None) -> None:
        super().register_hooks(with_stock_hooks(default_hooks, custom_hooks), custom_hooks)
        self.register_hook(FinishHook())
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
            seed = read_pretraining(folder).content["meta"].get("seed")
        super().set_randomness(seed, **options)

    def dump_config(self) -> None:
        """Waits until the run is accepted, so that a refused one leaves the saved config alone."""

    def train(self) -> nn.Module:
        self._console.started()
        with locked(Path(self.work_dir)) if self.rank == 0 else nullcontext():
            try:
                return super().train()
            finally:
                self.call_hook("after_stop")  # unlike `after_run`, however the run ends

    @property
    def _continues(self) -> bool:
        return bool(self._load_from or checkpoints_in(Path(self.work_dir)))

    def load_or_resume(self) -> None:
        if self._has_loaded:
            return
        folder, given = Path(self.work_dir).resolve(), self._load_from
        if checkpoints_in(folder):
            if not self._resume:
                raise UserError(
                    f"{folder} holds an earlier run. Add --resume, or choose another --work-dir."
                )
            # A file from elsewhere only starts a folder; its own progress comes first.
            self.resume(given if given and Path(given).resolve().parent == folder else str(folder))
            self._saved_step = self.iter
        elif given:
            (self.resume if self._resume else self.load_checkpoint)(given)
        super().dump_config()
        if self.rank == 0 and (listing := getattr(self.train_loop.dataset, "listing", None)):
            listing.save(folder / LISTING_FILE)

    def _read_checkpoint(self, source: str) -> dict:
        checkpoint = read_pretraining(local_path(source), resumable=self._resume)
        if self._resume:
            run, content = checkpoint.run, checkpoint.content
            if "settings" not in run or "optimizer" not in content:
                raise UserError(
                    f"Cannot resume {checkpoint.path}: another runner wrote it, or it has no "
                    "optimiser.\nSet resume=False to start a new work folder from its weights."
                )
            before = migrated(run["settings"])
            hint, defaults = self._batch_hint(before["images_per_step"]), default_settings(self)
            check_unchanged(before, run_settings(self), checkpoint.path, hint, defaults)
            self.train_loop.history = run["history"]
            self.train_loop.damaged.update(run["damaged"])
            if self.train_loop.store:
                self.train_loop.store.load_state_dict(run["window_encoder"])
            # The settings cover the data set, and version 1 recorded no `metainfo`.
            content["meta"]["dataset_meta"] = getattr(self.train_loop.dataset, "metainfo", None)
        return checkpoint.content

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
        loop, meta = self.train_loop, kwargs.get("meta") or {}
        run = {
            **self.bare_model.describe(),
            "settings": run_settings(self),
            "steps": loop.max_iters,
            "history": loop.history,
            "damaged": loop.damaged,
            **({"window_encoder": loop.store.state_dict()} if loop.store else {}),
        }
        super().save_checkpoint(
            out_dir, filename, *args, **kwargs | {"meta": {**meta, "cmtmae": run}}
        )
        if kwargs.get("save_optimizer", True) and is_found_in(
            Path(out_dir, filename), self.work_dir
        ):
            self._saved_step = meta.get("iter")
