"""What `cmtmae finetune` adds to a stock training loop: its runner and hooks."""

import hashlib
import io
import json
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS, RUNNERS
from torch import Tensor

from cmtmae_mm.engine.optim.wrapper import NOT_FINITE
from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import Progress, warn
from cmtmae_mm.runtime.devices import GIB
from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.tasks import task_of
from cmtmae_mm.weights.checkpoints import Checkpoint
from cmtmae_mm.weights.model_file import read_model, write_model

LAST_FILE, HISTORY_FILE = "last.safetensors", "history.json"
PYRAMID_LAYERS = tuple(f"backbone.pyramid.{part}." for part in ("stem", "stages", "widen"))


@HOOKS.register_module()
class FinetuneHook(Hook):
    """Shows the progress, and keeps the history and the latest model in the work folder.

    Validation only draws the curve. To choose an epoch by it would flatter the model's scores.

    Args:
        metric: The key of validation's results that is shown.
        name, factor: What the metric is called, and what makes it a percentage.
    """

    priority = "BELOW_NORMAL"

    def __init__(self, metric: str = "", name: str = "score", factor: float = 1) -> None:
        self.metric = metric
        self.name = name
        self.factor = factor
        self._training = ExitStack()
        self._validating = ExitStack()

    def before_train(self, runner: StrictRunner) -> None:
        self._file = Path(runner.work_dir, HISTORY_FILE)
        self.history: list[dict] = []
        if runner.epoch and self._file.exists():
            self._resume_history(runner)
        bar = Progress(
            desc="Training", total=runner.max_iters, initial=runner.iter, disable=runner.rank > 0
        )
        self._bar = self._training.enter_context(bar)

    def before_train_epoch(self, runner: StrictRunner) -> None:
        self._losses: list[float] = []

    def after_train_iter(
        self, runner: StrictRunner, *args: Any, outputs: dict, **kwargs: Any
    ) -> None:
        loss = float(outputs["loss"].detach())
        self._losses.append(loss)
        if not math.isfinite(loss):
            raise UserError(NOT_FINITE)
        self._bar.set_postfix_str(f"epoch {runner.epoch + 1}, loss {loss:.3f}", refresh=False)
        self._bar.update()

    def after_train_epoch(self, runner: StrictRunner) -> None:
        loss = sum(self._losses) / len(self._losses)
        self.history.append({"epoch": runner.epoch + 1, "loss": loss})
        self._save_history(runner)

    def before_val_epoch(self, runner: StrictRunner) -> None:
        self._validating.enter_context(redirect_stdout(io.StringIO()))  # pycocotools prints

    def after_val_epoch(self, runner: StrictRunner, metrics: dict) -> None:
        self._validating.close()
        score = self.factor * float(metrics.get(self.metric, 0))  # absent if nothing is detected
        self._save_model(runner)
        self.history[-1]["score"] = score
        self._save_history(runner)
        if runner.rank == 0:
            Progress.write(
                f"Epoch {runner.epoch}/{runner.max_epochs}: loss {self.history[-1]['loss']:.3f}, "
                f"{self.name} {score:.1f}"
            )
            sys.stdout.flush()

    def after_train(self, runner: StrictRunner) -> None:
        self._save_model(runner)

    def after_stop(self, runner: StrictRunner) -> None:
        self._validating.close()
        self._training.close()

    def _resume_history(self, runner: StrictRunner) -> None:
        saved = json.loads(self._file.read_bytes())
        self.history = [row for row in saved if row["epoch"] <= runner.epoch]
        # A checkpoint is written before its epoch's validation.
        is_last = runner.epoch == runner.max_epochs
        is_due = is_last or runner.epoch % runner.train_loop.val_interval == 0
        if is_due and runner.val_loop and self.history and "score" not in self.history[-1]:
            runner.val_loop.run()

    def _save_model(self, runner: StrictRunner) -> None:
        if runner.rank == 0:
            metainfo = runner.train_dataloader.dataset.metainfo
            state = runner.bare_model.state_dict()
            write_model(Path(runner.work_dir, LAST_FILE), runner.cfg.to_dict(), metainfo, state)

    def _save_history(self, runner: StrictRunner) -> None:
        if runner.rank == 0:
            write_text(self._file, json.dumps(self.history))


@HOOKS.register_module()
class FrozenFeaturesHook(Hook):
    """Remembers up to `gib` of a frozen backbone's features.

    It is for a CPU, where comparing inputs costs far less than the backbone does.
    """

    def __init__(self, gib: float = 2) -> None:
        self._free_bytes = gib * GIB
        self._remembered: dict[tuple, Tensor] = {}

    def before_train(self, runner: StrictRunner) -> None:
        backbone = runner.bare_model.backbone
        frozen_part = "token_maps" if hasattr(backbone, "pyramid") else "forward"
        self._forward = getattr(backbone, frozen_part)
        setattr(backbone, frozen_part, self._features)

    def _features(self, images: Tensor) -> tuple[Tensor]:
        return (torch.cat([self._features_of_one(image) for image in images.split(1)]),)

    def _features_of_one(self, image: Tensor) -> Tensor:
        pixels: Any = image.cpu().contiguous().numpy()
        is_mixed = torch.is_autocast_enabled(image.device.type)  # scoring is in fp32
        key = hashlib.blake2b(pixels).digest(), pixels.shape, is_mixed
        if key in self._remembered:
            return self._remembered[key]
        features = self._forward(image)[-1]
        if features.nbytes < self._free_bytes:
            self._free_bytes -= features.nbytes
            self._remembered[key] = features
        return features


@HOOKS.register_module()
class KeepHeadHook(Hook):
    """Copies all of a finished `model` but its encoder. Classes keep their rows, by name."""

    def __init__(self, model: str) -> None:
        self.source = model

    def before_train(self, runner: StrictRunner) -> None:
        if runner.iter:
            return
        start = read_model(self.source)
        task_class = task_of(start.model)
        if not task_class:
            raise UserError(f"{self.source} is no model of a task that `finetune` has.")
        task = task_class.of_model(start)
        classes = list(runner.train_dataloader.dataset.metainfo["classes"])

        for name, tensor in runner.bare_model.state_dict().items():
            if name.startswith("backbone.") and not name.startswith(PYRAMID_LAYERS):
                continue
            saved = start.state.get(name)
            layer = name.rpartition(".")[0]
            old_rows = task.class_rows(start.model, layer, start.classes)
            new_rows = task.class_rows(start.model, layer, classes)
            first_shared_axis = 1 if old_rows else 0
            if saved is None or saved.shape[first_shared_axis:] != tensor.shape[first_shared_axis:]:
                warn(f"The head of {self.source} has other layers, so parts of it start afresh.")
            elif old_rows and new_rows:
                _copy_rows(saved, old_rows, tensor, new_rows)
            else:
                tensor.copy_(saved)


def _copy_rows(source: Tensor, old_names: Sequence, target: Tensor, new_names: Sequence) -> None:
    """Each name stands for an equal share of its tensor's rows."""
    by_name = dict(zip(old_names, source.unflatten(0, (len(old_names), -1)), strict=True))
    for name, rows in zip(new_names, target.unflatten(0, (len(new_names), -1)), strict=True):
        if name in by_name:
            rows.copy_(by_name[name])


@RUNNERS.register_module()
class FinetuneRunner(StrictRunner):
    """Runs the config that `finetune` has saved, and resumes it by default."""

    checks_labels = False  # `finetune` has checked them
    has_console = owns_folder = True

    @classmethod
    def complete(cls, config: Config) -> None:
        """The saved config has no `resume`, since a test script would apply it to the weights."""
        super().complete(config)
        if not config.get("load_from"):
            config.setdefault("resume", True)

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """A run that seeded only its epochs was sound without loader workers, and keeps them."""
        super().check_checkpoint(checkpoint)
        seeds_only_epochs = self._resume and not checkpoint.meta.get("seeds_steps")
        if seeds_only_epochs and not self.train_dataloader.num_workers:
            self.seeding.seed_only_epochs(self.train_dataloader)

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        kwargs["meta"] = {**(kwargs.get("meta") or {}), "seeds_steps": self.seeding.seeds_steps}
        super().save_checkpoint(out_dir, filename, *args, **kwargs)

    def save_config(self) -> None:
        """`finetune` has saved it."""
