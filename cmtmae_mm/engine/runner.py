"""The base of our runners: strict about weights, and able to run on CPUs and current torch."""

import copy
import re
from collections.abc import Sized
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

from mmengine.config import Config
from mmengine.dist import broadcast, master_only
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop, Runner
from mmengine.visualization import Visualizer
from mmpretrain.registry import RUNNERS
from torch import nn

from cmtmae_mm.compat import distributed
from cmtmae_mm.compat.box_precision import keep_boxes_in_fp32
from cmtmae_mm.compat.distributed import fresh_store_options
from cmtmae_mm.compat.mps import keep_off_mps
from cmtmae_mm.compat.pickles import PlainCheckpointHook
from cmtmae_mm.compat.text_files import config_text, save_images_with_pillow
from cmtmae_mm.data.pipelines import sections
from cmtmae_mm.engine.data_root import follow_data_root
from cmtmae_mm.engine.inherited import check_amp, complete_wrapper
from cmtmae_mm.engine.own_labels import check_labels, fit_to_labels, follow_trained_classes
from cmtmae_mm.engine.seeding import SeedStepsHook, seed_each_batch
from cmtmae_mm.engine.settings import check_unchanged, cure
from cmtmae_mm.engine.start import (
    belongs_to,
    check_began_from,
    check_nothing_overwritten,
    last_saved,
)
from cmtmae_mm.errors import UserError, check_keys
from cmtmae_mm.labels.stock import ClassFolders
from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.models.loading import load_whole_model
from cmtmae_mm.runtime.console import Console
from cmtmae_mm.runtime.devices import tf32_matmuls, unwrapped
from cmtmae_mm.runtime.files import atomic_write, write_text
from cmtmae_mm.runtime.gpus import check_gpus
from cmtmae_mm.runtime.ranks import check_same, explaining_ranks
from cmtmae_mm.runtime.workers import (
    PATIENCE,
    explaining_workers,
    loader_workers,
    local_processes,
    workers_that_fit,
)
from cmtmae_mm.weights.checkpoints import Checkpoint, checkpoints_in, read_checkpoint
from cmtmae_mm.weights.downloads import is_url, local_path

# Guesses at a sample of a stock pipeline: a classifier's, or one with masks at 1024 px.
SAMPLE_BYTES, DENSE_SAMPLE_BYTES = 2**18, 2**23
SHARE_CHECKPOINTS = "Make the newest checkpoint readable on every node."


@RUNNERS.register_module()
class StrictRunner(Runner):
    """Runs every downstream config. A subclass chooses among its ways by these attributes."""

    checks_labels: ClassVar[bool] = True
    # The terminal gets warnings and plain lines, and mmengine's own go to the log file.
    has_console: ClassVar[bool] = False
    # The run goes on from its work folder's newest whole checkpoint, unless `resume` is False.
    owns_folder: ClassVar[bool] = False
    # The training loop is a stock one, whose draws the runner has to seed.
    seeds_steps: ClassVar[bool] = True
    _train_dataloader: Any

    def __init__(self, *args: Any, experiment_name: str | None = None, **kwargs: Any) -> None:
        # mmengine shares loggers and visualisers between runs of one name and second.
        name = experiment_name or f"cmtmae_{uuid4().hex[:6]}"
        super().__init__(*args, experiment_name=name, **kwargs)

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
        # mmseg's `inference_model` reads it in the saved config.
        if pipeline := (config.get("test_dataloader") or {}).get("dataset", {}).get("pipeline"):
            config.test_pipeline = pipeline

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        if self.has_console:
            self.console = Console(self.rank == 0, self.cfg.get("log_level", "INFO"))
            self.console.replace_stream_of(logger)
        return logger

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        save_images_with_pillow(built := super().build_visualizer(visualizer))
        return built

    def train(self) -> nn.Module:
        self.settle_start()
        tf32 = self.cfg.get("env_cfg", {}).get("tf32") and not distributed.on_cpu()
        with explaining_ranks(), explaining_workers(), tf32_matmuls() if tf32 else nullcontext():
            try:
                return super().train()
            finally:
                self.call_hook("after_stop")  # unlike `after_run`, however the run ends

    def test(self) -> dict:
        with explaining_ranks(), explaining_workers():
            return super().test()

    @property
    def bare_model(self) -> Any:
        return unwrapped(self.model)

    @property
    def accumulation(self) -> int:
        return self.cfg.optim_wrapper.get("accumulative_counts", 1)

    def setup_env(self, env_cfg: dict) -> None:
        keep_off_mps()
        check_gpus(local_processes() if self.distributed else 1)
        options = fresh_store_options() if self.launcher == "pytorch" else {}
        if self.distributed and distributed.on_cpu():
            distributed.join_gloo_group(self.launcher, **options)
        super().setup_env({**env_cfg, "dist_cfg": {**env_cfg.get("dist_cfg", {}), **options}})

    def set_randomness(self, seed: int | None = None, **options: Any) -> None:
        """A resumed run without a seed needs its earlier one before the loaders are built."""
        if seed is None and self.cfg.get("resume"):
            source = self.cfg.get("load_from") or last_saved(Path(self.work_dir))
            seed = read_checkpoint(local_path(source)).meta.get("seed") if source else None
        super().set_randomness(seed, **options)

    def build_model(self, model: Any) -> nn.Module:
        """Records what the backbone took from its encoder, so that the saved config is whole."""
        built = super().build_model(model)
        keep_boxes_in_fp32(built)
        backbone, recorded = getattr(built, "backbone", None), self.cfg.get("model", {})
        if (
            isinstance(backbone, CMTMAEViT)
            and not isinstance(built, CMTMAE)
            and "backbone" in recorded
        ):
            arch = {**backbone.arch_settings, **backbone.variant.options()}
            recorded["backbone"].update(arch=arch, patch_size=backbone.patch_size)
        return built

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and distributed.on_cpu():
            unused = {"find_unused_parameters": self.cfg.get("find_unused_parameters", False)}
            return distributed.wrap_on_cpu(model, model_wrapper_cfg or unused)
        return super().wrap_model(model_wrapper_cfg, model)

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Checks the paths first: mmseg takes a wrong one for an empty data set."""
        dataset = dataloader.get("dataset") if isinstance(dataloader, dict) else None
        if isinstance(dataset, dict) and dataset.get("data_root"):
            for part in (
                dataset.get("ann_file", ""),
                *dict(dataset.get("data_prefix", {})).values(),
            ):
                if not (path := Path(dataset["data_root"], part)).exists():
                    raise UserError(f"There is no {path}. Set --cfg-options data_root=FOLDER.")
        if isinstance(dataloader, dict):
            workers = dataloader.get("num_workers", 0)
            workers = loader_workers() if workers is None else workers
            is_dense = re.search("Pack(Det|Seg)Inputs", str(dataset))
            room = dataloader.get("batch_size", 1) * (
                DENSE_SAMPLE_BYTES if is_dense else SAMPLE_BYTES
            )
            dataloader = {**dataloader, "num_workers": workers_that_fit(workers, room)}
            if dataloader["num_workers"]:
                dataloader.setdefault("timeout", PATIENCE)
            else:  # torch refuses these then, and mmpretrain's train.py always sets the first
                for key in ("persistent_workers", "prefetch_factor", "timeout"):
                    dataloader.pop(key, None)
        loader = Runner.build_dataloader(dataloader, *args, **kwargs)
        if loader.drop_last and not len(loader):
            raise UserError(
                f"The {len(loader.dataset)} training images do not fill one batch of "
                f"{loader.batch_size} in each process. Lower train_dataloader.batch_size."
            )
        return loader

    def build_train_loop(self, loop: Any) -> Any:
        if self.seeds_steps and isinstance(loop, dict) and isinstance(self._train_dataloader, dict):
            by_rank = self._randomness_cfg.get("diff_rank_seed", False)
            loader = self.build_dataloader(self._train_dataloader, self.seed, by_rank)
            seed_each_batch(loader, self.seed, self.rank)
            self._train_dataloader = loader
        return super().build_train_loop(loop)

    def register_hooks(self, *args: Any, **kwargs: Any) -> None:
        if self.seeds_steps:
            self.seeding = SeedStepsHook()
            self.register_hook(self.seeding)
        super().register_hooks(*args, **kwargs)
        self.register_hook(_ShareBuffersHook())
        self.register_hook(_SaveConfigHook())
        self.register_hook(PlainCheckpointHook(), "LOWEST")

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        check_amp(optim_wrapper)
        return super().build_optim_wrapper(optim_wrapper)

    def build_evaluator(self, evaluator: Any) -> Any:
        """By default mmengine gathers results through `./.dist_test`, which nodes may not share."""
        built = super().build_evaluator(evaluator)
        chosen = any(
            part.keys() & {"collect_device", "collect_dir"} for part in sections(evaluator)
        )
        if isinstance(evaluator, dict | list) and not chosen:
            for metric in getattr(built, "metrics", ()):
                metric.collect_device = "gpu"  # through the process group, on CPUs too
        return built

    def scale_lr(self, optim_wrapper: OptimWrapper, auto_scale_lr: dict | None = None) -> None:
        """Unlike mmengine's rule, this one counts accumulation."""
        batch = self.cfg.train_dataloader.batch_size
        total = batch * self.world_size * self.accumulation
        scaling = auto_scale_lr or {}
        check_keys("auto_scale_lr", scaling, ("enable", "base_batch_size"))
        ratio = total / scaling["base_batch_size"] if scaling.get("enable") else 1
        for group in optim_wrapper.param_groups:
            group["lr"] *= ratio
        self.logger.info(
            f"Batch {batch} x {self.world_size} processes x {self.accumulation} accumulated = "
            f"{total}; peak learning rate {optim_wrapper.defaults['lr'] * ratio:.3g}"
        )

    def settle_start(self) -> None:
        """Decides whether training resumes, where the config leaves that open."""
        folder = Path(self.work_dir)
        if self.owns_folder and self.cfg.get("resume") is None:
            self._resume = bool(checkpoints_in(folder)) or not self._load_from
        check_nothing_overwritten(folder, self.start, self._resume)

    @property
    def start(self) -> str | None:
        """The checkpoint or work folder that the run goes on from, if any."""
        folder, given = Path(self.work_dir).resolve(), self._load_from
        if not self._resume:
            return given
        if not self.owns_folder:
            return given or last_saved(folder)
        # A file from elsewhere only starts a folder; its own progress comes first.
        return str(folder) if checkpoints_in(folder) and not belongs_to(given, folder) else given

    def load_or_resume(self) -> None:
        if not self._has_loaded and (source := self.start):
            (self.resume if self._resume else self.load_checkpoint)(source)

    def dump_config(self) -> None:
        """Waits until training begins, so that a test or a refused run leaves the saved one."""

    @master_only
    def save_config(self) -> None:
        """Writes the config into the work folder."""
        file = Path(self.work_dir, Path(self.cfg.filename or f"{self.timestamp}.py").name)
        if file.suffix == ".py":
            write_text(file, config_text(self.cfg))
        else:
            self.cfg.dump(file)

    def _check_ranks_agree(self) -> None:
        loader = self.train_dataloader
        images = loader.fingerprint() if hasattr(loader, "fingerprint") else _size_of(loader)
        check_same("their images", images, "Give every node the same files.")
        check_same("their start", "a checkpoint" if self.start else "none", SHARE_CHECKPOINTS)

    def resume(self, *args: Any, **kwargs: Any) -> None:
        super().resume(*args, **kwargs)
        check_same("the step that they resume from", self.iter, SHARE_CHECKPOINTS)

    def _init_model_weights(self) -> None:
        if self.distributed:
            self._check_ranks_agree()
        if not self.start:  # or else every tensor is about to be loaded
            super()._init_model_weights()
        resumes = self._resume and self.start
        if self.checks_labels and not resumes:
            share = slice(self.rank, None, self.world_size)
            for loop in filter(None, (self._train_loop, self._val_loop)):
                dataset = getattr(loop.dataloader, "dataset", None)
                check_labels(dataset, self.bare_model, share, loop is self._train_loop)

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

    def _follow_classes(self, checkpoint: Checkpoint) -> None:
        """Numbers the class folders as the checkpoint's head does."""
        is_new_training = isinstance(self._train_loop, BaseLoop) and not self._resume
        for loop in (self._train_loop, self._val_loop, self._test_loop):
            dataset = getattr(getattr(loop, "dataloader", None), "dataset", None)
            if isinstance(dataset, ClassFolders):
                follow_trained_classes(dataset, checkpoint, may_differ=is_new_training)
                self.visualizer.dataset_meta = dataset.metainfo
                if hasattr(loop, "evaluator"):
                    loop.evaluator.dataset_meta = dataset.metainfo

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Refuses one that this run cannot go on from."""
        if self._resume and (before := checkpoint.batch):
            size, rest = divmod(before["images_per_iteration"], self.world_size)
            same = {
                "train_dataloader.batch_size": size,
                "optim_wrapper.accumulative_counts": before["accumulation"],
            }
            check_unchanged(before, self._batch(), checkpoint.path, "" if rest else cure(same))

    def _batch(self) -> dict[str, int]:
        """A saved schedule counts iterations, so it holds only for the same batch."""
        images = self.cfg.train_dataloader.batch_size * self.world_size
        return {"images_per_iteration": images, "accumulation": self.accumulation}

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        kwargs["meta"] = {**(kwargs.get("meta") or {}), "batch": self._batch()}
        if is_url(out_dir):  # one of mmengine's remote back ends
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with atomic_write(Path(out_dir, filename)) as partial:
            super().save_checkpoint(out_dir, partial.name, *args, **kwargs)


class _SaveConfigHook(Hook):
    def before_train(self, runner: StrictRunner) -> None:
        runner.save_config()


class _ShareBuffersHook(Hook):
    """Unsynchronised BatchNorm leaves each rank its own statistics, and only rank 0's are saved."""

    def before_val(self, runner: Runner) -> None:
        for buffer in runner.model.buffers():
            broadcast(buffer)


def _size_of(loader: Any) -> str | None:
    dataset = getattr(loader, "dataset", None)
    return f"{len(dataset):,} samples" if isinstance(dataset, Sized) else None
