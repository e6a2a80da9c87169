"""The base of our runners: where a run starts, what it loads, and that it resumes exactly."""

import copy
from collections.abc import Sized
from pathlib import Path
from typing import Any, ClassVar

from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop, Runner
from mmpretrain.registry import RUNNERS
from torch import nn

from cmtmae_mm.engine.console_runner import ConsoleRunner
from cmtmae_mm.engine.data_root import follow_data_root
from cmtmae_mm.engine.inherited import complete_wrapper
from cmtmae_mm.engine.label_checks import check_labels
from cmtmae_mm.engine.optim.wrapper import check_amp
from cmtmae_mm.engine.own_labels import fit_to_labels, follow_trained_classes
from cmtmae_mm.engine.portable_runner import PortableRunner
from cmtmae_mm.engine.seeding import SeedStepsHook, seed_each_batch
from cmtmae_mm.engine.settings import Settings, batch_hint, check_unchanged, flat_settings
from cmtmae_mm.engine.start import (
    belongs_to,
    check_began_from,
    check_nothing_overwritten,
    last_saved,
)
from cmtmae_mm.errors import check_keys
from cmtmae_mm.labels.stock import ClassFolders
from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.models.loading import load_whole_model
from cmtmae_mm.runtime.devices import unwrapped
from cmtmae_mm.runtime.files import atomic_write
from cmtmae_mm.runtime.ranks import check_same, explaining_ranks
from cmtmae_mm.weights.checkpoints import Checkpoint, checkpoints_in, read_checkpoint
from cmtmae_mm.weights.downloads import is_url, local_path

SHARE_CHECKPOINTS = "Make the newest checkpoint readable on every node."


@RUNNERS.register_module()
class StrictRunner(ConsoleRunner, PortableRunner):
    """Runs every downstream config. It loads every tensor or refuses, and overwrites no other run.

    A subclass chooses among its ways by the attributes below, and by `has_console`.
    """

    checks_labels: ClassVar[bool] = True
    # The run goes on from its work folder's newest whole checkpoint, unless `resume` is False.
    owns_folder: ClassVar[bool] = False
    # The training loop is a stock one, whose draws the runner has to seed.
    seeds_steps: ClassVar[bool] = True
    _train_dataloader: Any

    @property
    def bare_model(self) -> Any:
        return unwrapped(self.model)

    @property
    def accumulation(self) -> int:
        return self.cfg.optim_wrapper.get("accumulative_counts", 1)

    # Building.

    @classmethod
    def from_cfg(cls, cfg: Any) -> Runner:
        config = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
        cls.complete(config)
        with explaining_ranks():  # wrapping the model is the ranks' first exchange
            return super().from_cfg(config)

    @classmethod
    def complete(cls, config: Config) -> None:
        """Changes the config before anything is built from it."""
        complete_wrapper(config)
        follow_data_root(config)
        fit_to_labels(config)
        test_set = (config.get("test_dataloader") or {}).get("dataset", {})
        if test_set.get("pipeline"):  # mmseg's `inference_model` reads it in the saved config
            config.test_pipeline = test_set["pipeline"]

    def set_randomness(self, seed: int | None = None, **options: Any) -> None:
        """A resumed run without a seed needs its earlier one before the loaders are built."""
        super().set_randomness(self._earlier_seed() if seed is None else seed, **options)

    def _earlier_seed(self) -> int | None:
        if not self.cfg.get("resume"):
            return None
        source = self.cfg.get("load_from") or last_saved(Path(self.work_dir))
        return read_checkpoint(local_path(source)).meta.get("seed") if source else None

    def build_model(self, model: Any) -> nn.Module:
        """Records what the backbone took from its encoder, so that the saved config is whole."""
        built = super().build_model(model)
        backbone: Any = getattr(built, "backbone", None)
        is_downstream_vit = isinstance(backbone, CMTMAEViT) and not isinstance(built, CMTMAE)
        if is_downstream_vit and "backbone" in self.cfg.get("model", {}):
            arch = {**backbone.arch_settings, **backbone.variant.options()}
            self.cfg.model.backbone.update(arch=arch, patch_size=backbone.patch_size)
        return built

    def register_hooks(self, *args: Any, **kwargs: Any) -> None:
        if self.seeds_steps:
            self.seeding = SeedStepsHook()
            self.register_hook(self.seeding)
        super().register_hooks(*args, **kwargs)

    def build_train_loop(self, loop: Any) -> Any:
        if self.seeds_steps and isinstance(loop, dict) and isinstance(self._train_dataloader, dict):
            diff_rank_seed = self._randomness_cfg.get("diff_rank_seed", False)
            loader = self.build_dataloader(self._train_dataloader, self.seed, diff_rank_seed)
            seed_each_batch(loader, self.seed, self.rank)
            self._train_dataloader = loader
        return super().build_train_loop(loop)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        check_amp(optim_wrapper)
        return super().build_optim_wrapper(optim_wrapper)

    def scale_lr(self, optim_wrapper: OptimWrapper, auto_scale_lr: dict | None = None) -> None:
        """Scales the rates to the images of a step. Unlike mmengine, it counts accumulation."""
        scaling = auto_scale_lr or {}
        check_keys("auto_scale_lr", scaling, ("enable", "base_batch_size"))
        batch_size = self.cfg.train_dataloader.batch_size
        images_per_step = batch_size * self.world_size * self.accumulation
        factor = images_per_step / scaling["base_batch_size"] if scaling.get("enable") else 1
        for group in optim_wrapper.param_groups:
            group["lr"] *= factor
        self.logger.info(
            f"Batch {batch_size} x {self.world_size} processes x {self.accumulation} accumulated = "
            f"{images_per_step}; peak learning rate {optim_wrapper.defaults['lr'] * factor:.3g}"
        )

    # Starting.

    def train(self) -> nn.Module:
        self.settle_start()
        try:
            return super().train()
        finally:
            self.call_hook("after_stop")  # unlike `after_run`, however the run ends

    def settle_start(self) -> None:
        """Decides whether training resumes, where the config leaves that open."""
        folder = Path(self.work_dir)
        if self.owns_folder and self.cfg.get("resume") is None:
            self._resume = bool(checkpoints_in(folder)) or not self._load_from
        check_nothing_overwritten(folder, self.start, self._resume)

    @property
    def start(self) -> str | None:
        """The checkpoint or work folder that the run goes on from, if any."""
        folder = Path(self.work_dir).resolve()
        if not self._resume:
            return self._load_from
        if not self.owns_folder:
            return self._load_from or last_saved(folder)
        if checkpoints_in(folder) and not belongs_to(self._load_from, folder):
            return str(folder)  # a file from elsewhere only starts a folder
        return self._load_from

    def _init_model_weights(self) -> None:
        """mmengine calls this when the loops are built, and before it loads a checkpoint."""
        if self.distributed:
            self._check_ranks_agree()
        if not self.start:  # or else every tensor is about to be loaded
            super()._init_model_weights()
        goes_on = self._resume and self.start
        if self.checks_labels and not goes_on:
            self._check_labels()

    def _check_ranks_agree(self) -> None:
        images = _describe_images(self.train_dataloader)
        check_same("their images", images, "Give every node the same files.")
        check_same("their start", "a checkpoint" if self.start else "none", SHARE_CHECKPOINTS)

    def _check_labels(self) -> None:
        share = slice(self.rank, None, self.world_size)
        for loop in filter(None, (self._train_loop, self._val_loop)):
            dataset = getattr(loop.dataloader, "dataset", None)
            check_labels(dataset, self.bare_model, share, is_training=loop is self._train_loop)

    # Loading.

    def load_or_resume(self) -> None:
        source = None if self._has_loaded else self.start
        if source and self._resume:
            self.resume(source)
        elif source:
            self.load_checkpoint(source)

    def resume(self, *args: Any, **kwargs: Any) -> None:
        super().resume(*args, **kwargs)
        check_same("the step that they resume from", self.iter, SHARE_CHECKPOINTS)

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict:
        checkpoint = read_checkpoint(local_path(filename), self._resume and self.owns_folder)
        if self._resume and self._load_from and not self.cfg.get("resume"):
            check_began_from(str(self._load_from), checkpoint)
        self.check_checkpoint(checkpoint)
        checkpoint.meta.pop("config", None)  # `resume` would execute it
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        self.logger.info(load_whole_model(self.bare_model, checkpoint, bool(self._resume)))
        self._follow_classes(checkpoint)
        self._has_loaded = True
        return checkpoint.content

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Refuses a checkpoint that this run cannot go on from."""
        saved_batch = checkpoint.batch
        if not self._resume or not saved_batch:
            return
        batch_size, left_over = divmod(saved_batch["images_per_iteration"], self.world_size)
        same_batch = {
            "train_dataloader.batch_size": batch_size,
            "optim_wrapper.accumulative_counts": saved_batch["accumulation"],
        }
        hint = "" if left_over else batch_hint(same_batch)
        check_unchanged(saved_batch, self._batch_settings(), checkpoint.path, hint)
        if "optimisation" in checkpoint.meta:
            saved = checkpoint.meta["optimisation"]
            check_unchanged(saved, self._optimisation_settings(), checkpoint.path)

    def _follow_classes(self, checkpoint: Checkpoint) -> None:
        """Numbers the class folders as the checkpoint's head does."""
        is_new_training = isinstance(self._train_loop, BaseLoop) and not self._resume
        for loop in (self._train_loop, self._val_loop, self._test_loop):
            if not isinstance(loop, BaseLoop):  # this run has not built it
                continue
            dataset = getattr(loop.dataloader, "dataset", None)
            if isinstance(dataset, ClassFolders):
                follow_trained_classes(dataset, checkpoint, may_differ=is_new_training)
                self.visualizer.dataset_meta = dataset.metainfo
                if hasattr(loop, "evaluator"):
                    loop.evaluator.dataset_meta = dataset.metainfo

    # Saving.

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        settings = {"batch": self._batch_settings(), "optimisation": self._optimisation_settings()}
        kwargs["meta"] = (kwargs.get("meta") or {}) | settings
        if is_url(out_dir):  # one of mmengine's remote back ends
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with atomic_write(Path(out_dir, filename)) as partial:
            super().save_checkpoint(out_dir, partial.name, *args, **kwargs)

    def _batch_settings(self) -> dict[str, int]:
        """A saved schedule counts iterations, so it holds only while these stay the same."""
        images = self.cfg.train_dataloader.batch_size * self.world_size
        return {"images_per_iteration": images, "accumulation": self.accumulation}

    def _optimisation_settings(self) -> Settings:
        """Resuming restores these from the checkpoint, so a change to them would do nothing."""
        wrapper = self.cfg.optim_wrapper
        restored = {key: wrapper[key] for key in ("optimizer", "paramwise_cfg") if key in wrapper}
        schedule = self.cfg.get("param_scheduler")
        return flat_settings({"optim_wrapper": restored, "param_scheduler": schedule})


def _describe_images(loader: Any) -> str | None:
    if hasattr(loader, "fingerprint"):
        return loader.fingerprint()
    dataset = getattr(loader, "dataset", None)
    return f"{len(dataset):,} samples" if isinstance(dataset, Sized) else None
