"""Starting, resuming and finishing a pre-training stage."""

import copy
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import EMAHook, Hook, RuntimeInfoHook
from mmengine.logging import MMLogger
from mmengine.runner import BaseLoop, Runner
from mmpretrain.registry import MODELS, RUNNERS
from torch import nn

from cmtmae_mm import migrations
from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.data.reduced import REDUCED_FOLDER
from cmtmae_mm.data.sources.listing import LISTING_FILE
from cmtmae_mm.engine import setup_hook  # noqa: F401  (registers the hook that the model names)
from cmtmae_mm.engine.begun_run import BegunRun, default_settings
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.inherited import complete_pretraining, supply_size
from cmtmae_mm.engine.loop import PretrainLoop
from cmtmae_mm.engine.optim.layer_decay import check_stock_groups
from cmtmae_mm.engine.run_settings import hook_settings, run_settings
from cmtmae_mm.engine.settings import batch_hint, check_unchanged, split_batch
from cmtmae_mm.engine.start import stage1_source
from cmtmae_mm.engine.step_runner import StepRunner
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.models.stage1 import find_stage1, restore, start_from
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.weights.checkpoints import Checkpoint, checkpoints_in, read_pretraining
from cmtmae_mm.weights.config_text import parse_config
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, write_encoder

# mmengine lets None remove only these of the default hooks.
STOCK_HOOKS = ("runtime_info", "timer", "sampler_seed", "logger", "param_scheduler", "checkpoint")


@RUNNERS.register_module()
class PretrainRunner(StepRunner):
    """Runs `PretrainLoop`. Whatever the hooks, it saves on a signal and at the end."""

    has_console = True
    owns_folder = True
    seeds_steps = False
    train_loop: PretrainLoop

    def __init__(self, *args: Any, cfg: Config, **kwargs: Any) -> None:
        self._begun: BegunRun = cfg.pop("begun_run", BegunRun())
        super().__init__(*args, cfg=cfg, **kwargs)

    # Building.

    @classmethod
    def from_cfg(cls, cfg: Any) -> Runner:
        """A run keeps the defaults that it began with, through both stages."""
        config = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
        begun = BegunRun.read(config)
        kept = begun.keep_defaults(config)
        config.begun_run = begun  # mmengine hands nothing but the config on to `__init__`
        runner = super().from_cfg(config)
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
                f"This run began under an earlier `fast` recipe, and keeps it as saved in {saved}."
            )
        super().complete(config)
        complete_pretraining(config)

    def _earlier_seed(self) -> int | None:
        return self._begun.seed

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        # mmengine takes our steps for micro-batches, and warns that some were lost. None ever is.
        logger.addFilter(lambda record: not str(record.msg).startswith("Resumed iteration number"))
        return logger

    def build_model(self, model: Any) -> nn.Module:
        self._refuse_early(model)
        built: Any = super().build_model(model)
        for loader in (self._train_dataloader, self._val_dataloader, self._test_dataloader):
            supply_size(loader, built.input_size)
        dataset: Any = (self._train_dataloader or {}).get("dataset")
        if type_name(dataset) == "ImageCrops" and not Path(dataset.get("listing") or "").is_file():
            dataset["listing"] = self._begun.listing
        return built

    def _refuse_early(self, model: Any) -> None:
        """Refuses what it can before a teacher is fetched."""
        self.ranks.check_shared(Path(self.work_dir))
        if self.cfg.get("compile"):
            raise UserError("`compile` would trace the whole step. Set model.compile_blocks=True.")
        model_class = MODELS.get(type_name(model)) if isinstance(model, dict) else type(model)
        if model_class and not issubclass(model_class, CMTMAE):
            raise UserError(
                f"PretrainRunner trains CMTMAE. For {model_class.__name__}, use mmengine's Runner."
            )
        self.settle_start()
        if not self.start and self.cfg.model.get("stage") == 2:
            find_stage1(stage1_source(self.cfg, self.cfg.model.get("stage1_from")))

    def register_hooks(self, default_hooks: Any = None, custom_hooks: Any = None) -> None:
        super().register_hooks(_with_stock_hooks(default_hooks, custom_hooks), custom_hooks)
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

    # Starting and loading.

    def train(self) -> nn.Module:
        self.console.started()
        with locked(Path(self.work_dir)) if self.rank == 0 else nullcontext():
            return super().train()

    def load_or_resume(self) -> None:
        if self._has_loaded:
            return
        super().load_or_resume()
        if self.rank == 0 and getattr(self.train_loop.dataset, "listing", None):
            self.train_loop.dataset.listing.save(Path(self.work_dir, LISTING_FILE))

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict:
        """A new run may differ from the checkpoint's. A test takes that model as it was."""
        if self._resume:
            return super().load_checkpoint(filename, *args, **kwargs)
        checkpoint = read_pretraining(local_path(filename))
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        is_training = isinstance(self._train_loop, BaseLoop)
        if is_training:
            start_from(self.bare_model, checkpoint)
        else:
            restore(self.bare_model, checkpoint)
        self._has_loaded = True
        return checkpoint.content

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Refuses a checkpoint of another run. The loop takes its state from one that passes."""
        record = checkpoint.pretraining().record
        if not record.settings or "optimizer" not in checkpoint.content:
            raise UserError(
                f"Cannot resume {checkpoint.path}: another runner wrote it, or it has no "
                "optimiser.\nSet resume=False to start a new work folder from its weights."
            )
        self._check_same_settings(checkpoint)
        self.train_loop.restore(record)
        # The settings cover the data set, so mmengine need not compare it.
        checkpoint.meta["dataset_meta"] = getattr(self.train_loop.dataset, "metainfo", None)

    def _check_same_settings(self, checkpoint: Checkpoint) -> None:
        record = checkpoint.record
        now = run_settings(self.cfg, self.bare_model, self.train_loop)
        # Where the record lacks the hooks, the checkpoint's config has them.
        saved_hooks = hook_settings(parse_config(checkpoint.meta.get("cfg", "")))
        before = {"teacher_class": now["teacher_class"], **saved_hooks, **record.settings}

        hint = ""
        if before["images_per_step"] != now["images_per_step"]:
            batch_size = self.cfg.train_dataloader.batch_size
            hint += batch_hint(split_batch(before["images_per_step"], self.world_size, batch_size))
        if before["max_epochs"] != now["max_epochs"]:
            hint += f" To go on from these weights there, add load_from={checkpoint.path}"
        defaults = default_settings(self.cfg, record.defaults)
        check_unchanged(before, now, checkpoint.path, hint, defaults)

    # Saving.

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Gives any hook's checkpoint the record that docs/formats.md describes."""
        record = {
            **self.bare_model.describe(),
            "settings": run_settings(self.cfg, self.bare_model, self.train_loop),
            "defaults": self._begun.defaults_to_record(self.cfg),
            **self.train_loop.recorded(),
        }
        kwargs["meta"] = {**(kwargs.get("meta") or {}), "cmtmae": record}
        super().save_checkpoint(out_dir, filename, *args, **kwargs)


class PretrainHook(Hook):
    """The base of the hooks that read `PretrainLoop`'s state."""

    def before_run(self, runner: Runner) -> None:
        if not isinstance(runner, PretrainRunner):
            raise UserError(
                f"{type(self).__name__} needs runner_type='mmpretrain.PretrainRunner'. Under "
                "another runner, remove it and use mmengine's hooks."
            )


def _with_stock_hooks(default_hooks: dict | None, custom_hooks: list | None) -> dict[str, Any]:
    """Returns the default hooks, without those of mmengine's that would wait for the GPU.

    A `LoggerHook` brings back the two whose values it prints.
    """
    hooks = {"logger": None, "sampler_seed": None, **(default_hooks or {})}
    hooks = {name: hook for name, hook in hooks.items() if hook is not None or name in STOCK_HOOKS}
    if isinstance(hooks["logger"], dict):
        hooks["logger"].setdefault("type", "LoggerHook")

    all_hooks = [*hooks.values(), *(custom_hooks or ())]
    if hooks["logger"] or any(map(_is_logger, all_hooks)):
        runtime_info, timer = {"type": "RuntimeInfoHook"}, {"type": "IterTimerHook"}
    else:
        runtime_info, timer = QuietRuntimeInfoHook(), None
    hooks["runtime_info"] = hooks.get("runtime_info") or runtime_info
    hooks["timer"] = hooks.get("timer") or timer
    return hooks


def _is_logger(hook: Any) -> bool:
    return "LoggerHook" in (type_name(hook), type(hook).__name__)


class QuietRuntimeInfoHook(RuntimeInfoHook):
    """Keeps the message hub up to date, except for the losses, which it would have to read."""

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        pass


class _FinishHook(Hook):
    """Writes the last checkpoint if no other hook has, and the encoder file."""

    priority = "VERY_LOW"

    def after_train(self, runner: PretrainRunner) -> None:
        runner.save_step(runner.iter)
        if runner.rank != 0:
            return
        shutil.rmtree(Path(runner.work_dir, REDUCED_FOLDER), ignore_errors=True)
        weights = runner.bare_model.encoder_weights()
        ema_hook = next((hook for hook in runner.hooks if isinstance(hook, EMAHook)), None)
        if ema_hook:  # as in the checkpoints that it writes
            weights = weights._replace(state=ema_hook.ema_model.module.backbone.state_dict())
        path = Path(runner.work_dir, ENCODER_FILE)
        write_encoder(path, weights)
        runner.logger.info(f"Finished at step {runner.iter}. The encoder is {path}")
