"""What `cmtmae finetune` adds to a stock training loop: its runner and hooks."""

import hashlib
import io
import json
import math
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS, RUNNERS
from torch import Tensor

from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import Progress, warn
from cmtmae_mm.runtime.devices import GIB
from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.tasks import task_of
from cmtmae_mm.weights.checkpoints import Checkpoint
from cmtmae_mm.weights.model_file import read_model, write_model

LAST_FILE, HISTORY_FILE = "last.safetensors", "history.json"


@HOOKS.register_module()
class FinetuneHook(Hook):
    """Shows the progress, and keeps the history and the latest model in the work folder.

    Validation only draws the curve. To choose an epoch by it would flatter the model's scores.

    Args:
        metric: The key of validation's results that is shown.
        name, factor: What the metric is called, and what makes it a percentage.
    """

    priority = "BELOW_NORMAL"

    def __init__(self, metric: str, name: str, factor: float = 1) -> None:
        self.metric, self.name, self.factor = metric, name, factor
        self._training, self._validating = ExitStack(), ExitStack()

    def before_train(self, runner: StrictRunner) -> None:
        self._file, loop = Path(runner.work_dir, HISTORY_FILE), runner.train_loop
        saved = json.loads(self._file.read_bytes()) if self._file.exists() and runner.epoch else []
        self.history: list[dict] = [row for row in saved if row["epoch"] <= runner.epoch]
        # A checkpoint is written before its epoch's validation.
        due = runner.epoch % loop.val_interval == 0 or runner.epoch == runner.max_epochs
        if self.history and due and runner.val_loop and "score" not in self.history[-1]:
            runner.val_loop.run()
        bar = Progress(
            desc="Training", total=runner.max_iters, initial=runner.iter, disable=runner.rank > 0
        )
        self._bar = self._training.enter_context(bar)

    def before_train_epoch(self, runner: StrictRunner) -> None:
        self._losses: list[float] = []

    def after_train_iter(
        self, runner: StrictRunner, *args: Any, outputs: dict, **kwargs: Any
    ) -> None:
        self._losses.append(loss := float(outputs["loss"].detach()))
        if not math.isfinite(loss):
            raise UserError(
                "The loss is not finite. Lower optim_wrapper.optimizer.lr in config.py."
            )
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
    """For a CPU, where comparing inputs costs far less than the backbone does."""

    def __init__(self, gib: float = 2) -> None:
        self.room, self._known = gib * GIB, dict[tuple, Tensor]()

    def before_train(self, runner: StrictRunner) -> None:
        backbone = runner.bare_model.backbone
        frozen_part = "token_maps" if hasattr(backbone, "pyramid") else "forward"
        self._forward = getattr(backbone, frozen_part)
        setattr(backbone, frozen_part, self._features)

    def _features(self, images: Tensor) -> tuple[Tensor]:
        return (torch.cat([self._of_one(image) for image in images.split(1)]),)

    def _of_one(self, image: Tensor) -> Tensor:
        pixels: Any = image.cpu().contiguous().numpy()
        digest = hashlib.blake2b(pixels).digest()
        key = digest, pixels.shape, torch.is_autocast_enabled(image.device.type)  # scoring is fp32
        if (features := self._known.get(key)) is None:
            features = self._forward(image)[-1]
            if (room := self.room - features.nbytes) > 0:
                self.room, self._known[key] = room, features
        return features


PYRAMID_LAYERS = tuple(f"backbone.pyramid.{part}." for part in ("stem", "stages", "widen"))


@HOOKS.register_module()
class KeepHeadHook(Hook):
    """Copies all but the encoder. The classes that both models have keep their rows, by name."""

    def __init__(self, model: str) -> None:
        self.source = model

    def before_train(self, runner: StrictRunner) -> None:
        if runner.iter:
            return
        old, classes = (
            read_model(self.source),
            list(runner.train_dataloader.dataset.metainfo["classes"]),
        )
        task = task_of(old.model)
        shares_boxes = old.model.get("roi_head", {}).get("bbox_head", {}).get("reg_class_agnostic")
        for name, tensor in runner.bare_model.state_dict().items():
            is_new_layer = not name.startswith("backbone.") or name.startswith(PYRAMID_LAYERS)
            if not is_new_layer:
                continue
            saved = old.state.get(name)
            is_shared = ".fc_reg." in name and shares_boxes
            by_class = task and name.rpartition(".")[0] in task.class_layers and not is_shared
            if saved is None or saved.shape[bool(by_class) :] != tensor.shape[bool(by_class) :]:
                warn(f"The head of {self.source} has other layers, so parts of it start afresh.")
            elif by_class:
                _copy_rows(saved, old.classes, tensor, classes, "fc_cls" in name)
            else:
                tensor.copy_(saved)


def _copy_rows(saved: Tensor, old: list, tensor: Tensor, new: list, has_background: bool) -> None:
    """A class may have several rows, and the background's come last."""
    old, new = ([*names, None] if has_background else names for names in (old, new))
    source, target = saved.unflatten(0, (len(old), -1)), tensor.unflatten(0, (len(new), -1))
    for row, name in enumerate(new):
        if name in old:
            target[row].copy_(source[old.index(name)])


@RUNNERS.register_module()
class FinetuneRunner(StrictRunner):
    checks_labels = False  # `finetune` has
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
